// The jobs, each with its deployment, services, checks and allocations.

import { addressOf } from "../decide/address.js";
import { whyUnplaced } from "../decide/attention.js";
import { inNamespace, plural } from "../decide/format.js";
import { failingTasks, opening } from "../decide/health.js";
import { awaitsPromotion, filtered, listedAllocs, listedJobs, servicesOf } from "../decide/jobs.js";
import { badge, byId, make, redraw } from "./dom.js";
import { drawTracks } from "./timeline.js";

const DEPLOYMENT_TONES = { successful: "good", failed: "bad", running: "warn", paused: "warn" };

export function drawJobs(jobs, view, now) {
  // Neither the open row nor the focused one is ever pushed off the list.
  const kept = [view.alloc, document.activeElement?.dataset.key];
  const matching = filtered(jobs, view.filter);
  const chosen = matching.find(({ key }) => key === view.job);
  const first = new Set(view.all ? matching : [...listedJobs(matching, kept), chosen]);
  const listed = matching.filter((job) => first.has(job));
  const whole = new Map(jobs.map((job) => [job.key, job]));
  redraw(byId("job-list"), listed.map((job) => drawJob(job, whole.get(job.key), { view, now, kept })));

  const more = matching.length - listed.length;
  redraw(
    byId("unlisted"),
    !jobs.length && ["No job is here yet. Start one with ", make("code", "corelet job run FILE"), "."],
    jobs.length && !matching.length && "Nothing matches the filter.",
    more && make("a.more", { href: addressOf(view, { all: "1" }) }, `Show ${plural(more, "more job")}`),
  );
  if (byId("filter").value !== view.filter) byId("filter").value = view.filter;
}

function drawJob(job, whole, { view, now, kept }) {
  const isChosen = job.key === view.job;
  const allocs = isChosen ? job.allocs : listedAllocs(job, kept);
  const facts = [job.Type, job.Version !== null && `version ${job.Version}`].filter(Boolean).join(" · ");
  const toggle = isChosen ? { job: "" } : { job: job.key };
  return make(
    "article.job",
    { key: job.key, "aria-current": isChosen && "true" },
    make(
      "div.heading",
      { key: "heading" },
      make("h3", make("a", { href: addressOf(view, toggle) }, inNamespace(job.Namespace, job.ID))),
      make("span.quiet", facts),
      badge(job.status),
    ),
    job.Unplaced.map((one) => make("p.unplaced", whyUnplaced(one))),
    make(
      "dl",
      job.Deployments.slice(-1).map(drawDeployment),
      servicesOf(whole.allocs).map(drawService),
    ),
    make("div.allocs", { key: "allocs" }, allocs.map((alloc) => drawAlloc(alloc, view, now))),
    allocs.length < job.allocs.length &&
      make("a.more", { href: addressOf(view, toggle) }, `Show all ${plural(job.allocs.length, "allocation")}`),
  );
}

function drawDeployment({ Status, StatusDescription, JobVersion, TaskGroups }) {
  const sum = (field) => Object.values(TaskGroups).reduce((total, group) => total + group[field], 0);
  const counts = `version ${JobVersion}, ${sum("HealthyAllocs")} of ${sum("DesiredTotal")} healthy`;
  const saysMore = Status === "failed" || Object.values(TaskGroups).some(awaitsPromotion);
  const tone = DEPLOYMENT_TONES[Status] ?? "plain";
  return [
    make("dt", "Deployment"),
    make(
      "dd.deployment",
      make(`span.${tone}`, Status),
      make("span.quiet", ` · ${counts}`),
      saysMore && make("div.quiet", StatusDescription),
    ),
  ];
}

function drawService({ name, instances, checks }) {
  const drawCheck = ({ name, tone, passing, total }) =>
    make("div.check", make(`span.${tone}`, `${passing} of ${total} passing`), make("span.quiet", ` · ${name}`));
  const facts = ` · ${instances[0].Provider}, ${plural(instances.length, "instance")}`;
  return [make("dt", "Service"), make("dd.service", name, make("span.quiet", facts), checks.map(drawCheck))];
}

function drawAlloc(alloc, view, now) {
  const notes = failingTasks(alloc, now)
    .filter(({ Restarts }) => Restarts)
    .map(({ Name, Restarts }) => `${Name}: ${plural(Restarts, "restart")}`);
  return make(
    "a.alloc",
    {
      key: alloc.ID,
      href: addressOf(view, opening(alloc, now)),
      "aria-current": alloc.ID === view.alloc && "true",
      "data-shows": "detail",
    },
    make("span.name", `${alloc.Group}[${alloc.Index}]`, alloc.IsCanary && make("span.quiet", " canary")),
    make("code.quiet", alloc.ID.slice(0, 8)),
    make("span.tracks", drawTracks(alloc, now)),
    badge(alloc.status),
    notes.length && make("span.note.bad", notes.join(", ")),
  );
}
