// The allocation that is open: its timeline, its chosen task's use, its checks and its events.

import { NO_ALLOC, addressOf } from "../decide/address.js";
import { cpuList, dateAndClock, inNamespace, plural } from "../decide/format.js";
import { judgedEvents } from "../decide/health.js";
import { samplesOf } from "../decide/history.js";
import { drawCharts } from "./charts.js";
import { badge, byId, make, redraw } from "./dom.js";
import { drawTimeline } from "./timeline.js";

const CHECK_TONES = { success: "good", failure: "bad" };

let lastOpen = null; // So that it can be named once it is gone.

export function drawDetail(alloc, view, { history, now }) {
  byId("detail").hidden = !view.alloc;
  byId("gone").hidden = Boolean(alloc);
  byId("alloc-body").hidden = !alloc;
  byId("close").href = addressOf(view, NO_ALLOC);
  if (alloc) lastOpen = alloc;
  const named = lastOpen?.ID === view.alloc ? lastOpen : null;
  redraw(byId("alloc-name"), named ? inNamespace(named.Namespace, named.Name) : "Unknown allocation");
  redraw(byId("alloc-status"), badge(alloc?.status ?? { label: "gone", tone: "plain" }));
  redraw(byId("alloc-facts"), make("code", view.alloc), alloc && factsOf(alloc).map((fact) => ` · ${fact}`));
  if (!alloc) return;

  const task = alloc.Tasks.find(({ Name }) => Name === view.task);
  redraw(byId("timeline"), drawTimeline(alloc, view, now));
  redraw(byId("task-name"), task.Name);
  redraw(byId("task-facts"), `${task.Driver} · ${task.Cpus ? `owns ${cpuList(task.Cpus)}` : cpusWanted(task)}`);
  redraw(byId("charts"), drawCharts(task, samplesOf(history, alloc.ID, task.Name), now));
  const drawStream = (log) =>
    make("a", { key: log, href: addressOf(view, { log }), "aria-current": log === view.log && "true" }, log);
  redraw(byId("streams"), ["stdout", "stderr"].map(drawStream));
  byId("services").hidden = !alloc.Services.length;
  redraw(byId("service-list"), alloc.Services.map(drawService));
  redraw(byId("events"), eventsOf(alloc).map(drawEvent));
}

const cpusWanted = ({ Cores }) => (Cores ? `asks for ${plural(Cores, "core")}` : "shared cpus");

const factsOf = (alloc) =>
  [
    alloc.Version !== undefined && `version ${alloc.Version}`,
    alloc.Reschedules && `after ${plural(alloc.Reschedules, "reschedule")}`,
    alloc.WhyStopped,
  ].filter(Boolean);

function drawService({ Name, Provider, Port, Checks }) {
  const host = Port?.IP.includes(":") ? `[${Port.IP}]` : Port?.IP;
  const drawCheck = ({ Name, Status, Output }) =>
    make("div", make(`span.${CHECK_TONES[Status] ?? "warn"}`, Status), ` ${Name}`, Output && make("span.quiet", ` · ${Output}`));
  return [
    make("dt", Name),
    make("dd", make("span.quiet", Provider, Port && ` · port ${Port.Label} is ${host}:${Port.Value}`), Checks.map(drawCheck)),
  ];
}

// Newest first.
const eventsOf = (alloc) =>
  alloc.Tasks.flatMap((task) => judgedEvents(task).map((event) => ({ ...event, task: task.Name })))
    .sort((left, right) => left.Time - right.Time)
    .reverse();

const drawEvent = ({ tone, Time, task, Type, Message }) =>
  make(
    "tr",
    { key: `${task} ${Time} ${Type}`, "data-tone": tone },
    make("td.quiet", dateAndClock(Time)),
    make("td", task),
    make("td", Type),
    make("td", Message),
  );
