// What needs attention, worst first. An item's `opens` is the part of a view that shows more.

import { noisyCores } from "./cpus.js";
import { ago, inNamespace, plural } from "./format.js";
import { RECENT_MS, failingChecks, failingTasks, isOver, lastFailure, opening } from "./health.js";
import { awaitsPromotion, byTone, failedDeployment, isCurrent } from "./jobs.js";

export const SLOW_START_MS = 10e3;
export const REVERT_MS = 60 * 60e3; // For how long a deployment that was rolled back is listed.

export function needsAttention({ jobs, host, map, now }) {
  const ofJobs = jobs
    .filter((job) => !job.Stop)
    .flatMap((job) => [crashes, checks, deployments, unplaced, slowStarts].flatMap((find) => find(job, now)));
  return [...(host ? ofHost(host, jobs) : []), ...ofJobs, ...(map ? noisyCores(map) : [])].sort(byTone);
}

const nameOf = (job) => inNamespace(job.Namespace, job.ID);
const toJob = (job) => ({ job: job.key, filter: "" });
const inHowMany = (found) => (found.length > 1 ? ` in ${plural(found.length, "allocation")}` : "");

// One item for each task of the job, however many allocations it fails in.
function crashes(job, now) {
  const found = job.allocs.flatMap((alloc) =>
    failingTasks(alloc, now)
      .map((task) => ({ alloc, task, failure: lastFailure(task) }))
      // A task that fails for good is replaced, so a loop may run through many allocations.
      .filter(({ failure }) => isCurrent(alloc, job) || (isOver(alloc) && now - failure?.Time < RECENT_MS)),
  );
  const byTask = Map.groupBy(found, ({ alloc, task }) => `${alloc.Group}/${task.Name}`);
  return [...byTask].map(([name, all]) => {
    const { alloc, task, failure } = all.toSorted((left, right) => right.failure?.Time - left.failure?.Time)[0];
    const restarts = all.reduce((sum, one) => sum + one.task.Restarts, 0);
    const counts = [restarts && plural(restarts, "restart"), alloc.Reschedules && plural(alloc.Reschedules, "reschedule")];
    const summary = `${counts.filter(Boolean).join(", ") || "Failed"}${inHowMany(all)}.`;
    const what = failure?.Type === "Terminated" ? "Last exit" : failure?.Type;
    return {
      tone: all.some((one) => isCurrent(one.alloc, job)) ? "bad" : "warn",
      kind: task.Failed ? "Failed" : "Crashing",
      subject: `${nameOf(job)}.${name}`,
      text: failure ? `${summary} ${what} ${ago(failure.Time, now)}: ${failure.Message}` : summary,
      opens: opening(alloc, now, task.Name),
    };
  });
}

function checks(job, now) {
  const found = job.allocs
    .filter((alloc) => isCurrent(alloc, job))
    .flatMap((alloc) => failingChecks(alloc).map((one) => ({ ...one, alloc })));
  const byCheck = Map.groupBy(found, ({ service, check }) => `${service.Name}: ${check.Name}`);
  return [...byCheck].map(([name, all]) => ({
    tone: "bad",
    kind: "Check fails",
    subject: `${nameOf(job)}, service ${name}`,
    text: `It fails${inHowMany(all)}: ${all[0].check.Output}`,
    opens: opening(all[0].alloc, now),
  }));
}

function deployments(job, now) {
  const item = (tone, kind, { JobVersion, StatusDescription }) => ({
    tone,
    kind,
    subject: `${nameOf(job)}, version ${JobVersion}`,
    text: StatusDescription,
    opens: toJob(job),
  });
  return job.Deployments.flatMap((one) => {
    if (one === failedDeployment(job)) return [item("bad", "Deployment failed", one)];
    if (one.RevertedTo !== null && job.Version === one.JobVersion + 1 && now - one.ModifyTime / 1e6 < REVERT_MS) {
      return [item("warn", "Rolled back", one)];
    }
    if (one.Status === "paused" || (one.Status === "running" && awaitsOperator(one))) {
      return [item("warn", "Deployment waits", one)];
    }
    return [];
  });
}

const awaitsOperator = ({ TaskGroups }) =>
  Object.values(TaskGroups).some(
    (group) => awaitsPromotion(group) && !group.AutoPromote && group.HealthyAllocs >= group.DesiredCanaries,
  );

export const whyUnplaced = ({ Count, Group, Reason }) =>
  `${plural(Count, "allocation")} of group "${Group}" ${Count === 1 ? "waits" : "wait"}: ${Reason}`;

const unplaced = (job) =>
  job.Unplaced.map((one) => ({
    tone: "warn",
    kind: "Waiting",
    subject: `${nameOf(job)}.${one.Group}`,
    text: whyUnplaced(one),
    opens: toJob(job),
  }));

// Allocations that are placed and do not start. Their last event says what they wait for.
function slowStarts(job, now) {
  const found = job.allocs
    .filter((alloc) => isCurrent(alloc, job) && alloc.status.label === "pending")
    .flatMap((alloc) => {
      const events = alloc.Tasks.flatMap((task) => task.Events.map((event) => ({ alloc, task, event })));
      events.sort((left, right) => left.event.Time - right.event.Time);
      return now - events[0]?.event.Time > SLOW_START_MS ? events.slice(-1) : [];
    });
  return [...Map.groupBy(found, ({ alloc }) => alloc.Group)].map(([group, all]) => ({
    tone: "warn",
    kind: "Not started",
    subject: `${nameOf(job)}.${group}`,
    text: `Pending${inHowMany(all)}. Last event ${ago(all[0].event.Time, now)}: ${all[0].event.Message}`,
    opens: opening(all[0].alloc, now, all[0].task.Name),
  }));
}

function ofHost(host, jobs) {
  const unfinished = jobs.flatMap(({ allocs }) => allocs).filter((alloc) => !isOver(alloc));
  const used = new Set(unfinished.flatMap(({ Tasks }) => Tasks.map(({ Driver }) => Driver)));
  // A driver that the host lacks is no fault until an allocation needs it.
  const drivers = host.Drivers.filter(({ Name, Detected, Healthy }) => !Healthy && (Detected || used.has(Name)));
  const closed = { tone: "warn", subject: "This node", text: "It takes no new allocations." };
  return [
    host.Trouble && { tone: "bad", kind: "Agent unhealthy", subject: "This node", text: host.Trouble },
    ...drivers.map(({ Name, Why }) => ({ tone: "bad", kind: "Driver unhealthy", subject: Name, text: Why })),
    host.IsIneligible && { ...closed, kind: host.IsDraining ? "Draining" : "Ineligible" },
  ].filter(Boolean);
}
