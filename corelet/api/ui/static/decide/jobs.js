// Puts each allocation under its job, and decides their order and which of them are listed.

import { allocStatus, isOver } from "./health.js";

export const MOST_JOBS = 40;
export const MOST_ALLOCS = 8; // Of one job.

const SHORTEST_ID = 4; // A shorter word, such as "db", would match IDs by chance.
const TONES = ["bad", "warn", "good", "plain"];
const byName = new Intl.Collator("en", { numeric: true }).compare;

export const byTone = (left, right) => TONES.indexOf(left.tone) - TONES.indexOf(right.tone);

// The jobs, those in trouble first. Each job and allocation gains a `status`.
export function jobsOf(overview, now) {
  const jobs = new Map();
  for (const job of overview.Jobs) {
    const key = `${job.Namespace}/${job.ID}`;
    jobs.set(key, { ...job, key, allocs: [] });
  }
  overview.Allocs.forEach((alloc, place) => {
    const { allocs } = jobs.get(`${alloc.Namespace}/${alloc.JobID}`);
    allocs.push({ ...alloc, place, status: allocStatus(alloc, now) });
  });
  for (const job of jobs.values()) {
    job.allocs.sort(inOrder);
    job.status = jobStatus(job);
  }
  return [...jobs.values()].sort((left, right) => byTone(left.status, right.status) || byName(left.key, right.key));
}

// Unfinished ones by group and index, and then the finished ones, newest first.
function inOrder(left, right) {
  if (isOver(left) || isOver(right)) return isOver(left) - isOver(right) || right.place - left.place;
  return byName(left.Group, right.Group) || left.Index - right.Index || right.place - left.place;
}

// Whether it still stands for its place in the job, so that its failure is the job's.
export const isCurrent = (alloc, job) => !job.Stop && alloc.DesiredStatus === "run" && !alloc.IsReplaced;

function jobStatus(job) {
  const current = job.allocs.filter((alloc) => isCurrent(alloc, job));
  const worst = current.map(({ status }) => status).sort(byTone)[0];
  if (worst?.tone === "bad") return worst;
  if (job.Stop) return { label: job.allocs.every(isOver) ? "stopped" : "stopping", tone: "plain" };
  if (failedDeployment(job)) return { label: "deployment failed", tone: "bad" };
  if (job.Unplaced.length) return { label: "waiting", tone: "warn" };
  if (job.IsParent) return { label: "launches jobs", tone: "plain" };
  return worst ?? { label: job.Status === "pending" ? "pending" : "stopped", tone: "plain" };
}

// Its latest deployment, if that failed and no other version has been run since.
export function failedDeployment(job) {
  const latest = job.Deployments.at(-1);
  return latest?.Status === "failed" && latest.JobVersion === job.Version ? latest : undefined;
}

export const awaitsPromotion = (group) => group.DesiredCanaries > 0 && !group.Promoted;

// The jobs that match every word, each with only the allocations that do.
export function filtered(jobs, filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return jobs;
  const matches = (texts, id = "") => {
    const text = texts.join(" ").toLowerCase();
    return words.every((word) => text.includes(word) || (word.length >= SHORTEST_ID && id.startsWith(word)));
  };
  return jobs.flatMap((job) => {
    const ofJob = [job.key.replace(/^default\//, ""), job.Type];
    const allocs = job.allocs.filter((alloc) => matches([...ofJob, ...wordsOf(alloc)], alloc.ID));
    return allocs.length || matches([...ofJob, job.status.label]) ? [{ ...job, allocs }] : [];
  });
}

const wordsOf = (alloc) => [
  alloc.Name,
  alloc.status.label,
  ...alloc.Tasks.flatMap(({ Name, Driver }) => [Name, Driver]),
  ...alloc.Services.map(({ Name }) => Name),
];

// A job's first allocations, and as many that are in trouble, and any whose ID is in `kept`.
export function listedAllocs(job, kept) {
  const inTrouble = job.allocs.filter((alloc) => alloc.status.tone === "bad" && isCurrent(alloc, job));
  const first = new Set([...job.allocs.slice(0, MOST_ALLOCS), ...inTrouble.slice(0, MOST_ALLOCS)]);
  return job.allocs.filter((alloc) => first.has(alloc) || kept.includes(alloc.ID));
}

export const listedJobs = (jobs, kept) =>
  jobs.filter((job, index) => index < MOST_JOBS || job.allocs.some(({ ID }) => kept.includes(ID)));

// Each service of the allocations once, with its instances, and its checks counted by status.
export function servicesOf(allocs) {
  const instances = Map.groupBy(allocs.flatMap(({ Services }) => Services), ({ Name }) => Name);
  return [...instances].map(([name, all]) => {
    const results = Map.groupBy(all.flatMap(({ Checks }) => Checks), ({ Name }) => Name);
    const checks = [...results].map(([name, all]) => {
      const count = (status) => all.filter(({ Status }) => Status === status).length;
      const tone = count("failure") ? "bad" : count("success") < all.length ? "warn" : "good";
      return { name, tone, passing: count("success"), total: all.length };
    });
    return { name, instances: all, checks };
  });
}
