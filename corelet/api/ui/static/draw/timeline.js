// An allocation's tasks against time, drawn from their events.

import { addressOf } from "../decide/address.js";
import { clock, duration, plural } from "../decide/format.js";
import { inStartOrder, isOver, judgedEvents, opening, roleOf, taskStatus } from "../decide/health.js";
import { phases, scale, ticks } from "../decide/timeline.js";
import { make } from "./dom.js";

// The small form, for a row of the list. It marks only failures.
export function drawTracks(alloc, now) {
  const percents = scaleOf(alloc, now);
  return inStartOrder(alloc.Tasks).map((task) => drawTrack(task, percents, ({ tone }) => tone === "bad"));
}

// The large form, in which each row chooses its task.
export function drawTimeline(alloc, view, now) {
  const percents = scaleOf(alloc, now);
  const drawRow = (task) => {
    const { label, tone } = taskStatus(task, now);
    const href = addressOf(view, opening(alloc, now, task.Name));
    return make(
      "a.row",
      { key: task.Name, href, "aria-current": task.Name === view.task && "true" },
      make(
        "span.task",
        make("b.name", task.Name),
        make("span.role.quiet", roleOf(task)),
        make(`span.state.${tone}`, task.Restarts ? `${label}, ${plural(task.Restarts, "restart")}` : label),
      ),
      drawTrack(task, percents, () => true),
    );
  };
  const moments = [...percents.keys()];
  const drawTick = (ms) => {
    let text = ms === moments[0] ? `${clock(ms)} UTC` : `+${duration(ms - moments[0])}`;
    if (ms === moments.at(-1) && !isOver(alloc)) text = "now";
    return make("span.tick", { style: { left: `${percents.get(ms)}%` } }, text);
  };
  // The first label is the longest, so its neighbour is left out unless it is far enough.
  const labelled = ticks(percents).filter((ms, index) => !index || percents.get(ms) > 30);
  return [
    inStartOrder(alloc.Tasks).map(drawRow),
    make("div.row", make("span"), make("span.axis", labelled.map(drawTick))),
    make(
      "div.legend",
      ["waiting", "running", "stopping"].map((phase) => make("span", make(`i.bar.${phase}`), phase)),
      make("span", make("i.mark.bad"), "failure"),
      make("span", "Long gaps are drawn shorter."),
    ),
  ];
}

function scaleOf(alloc, now) {
  const moments = alloc.Tasks.flatMap(({ Events }) => Events.map(({ Time }) => Time));
  moments.sort((left, right) => left - right);
  if (moments.length && !isOver(alloc)) moments.push(Math.max(now, moments.at(-1) + 1));
  return scale(moments);
}

function drawTrack(task, percents, isMarked) {
  const drawBar = ({ phase, from, to }) => {
    const style = { left: `${percents.get(from)}%`, width: `${percents.get(to) - percents.get(from)}%` };
    return make(`span.bar.${phase}`, { style, title: `${phase} for ${duration(to - from)}` });
  };
  const drawMark = ({ tone, Time, Type, Message }) =>
    make(`span.mark.${tone}`, { style: { left: `${percents.get(Time)}%` }, title: `${Type}: ${Message}` });
  return make(
    "span.track",
    phases(task, [...percents.keys()].at(-1)).map(drawBar),
    judgedEvents(task).filter(isMarked).map(drawMark),
  );
}
