// A task's cpu, memory and run-queue wait over the last minutes.

import { bytes, duration, percent } from "../decide/format.js";
import { lines, spanOf } from "../decide/history.js";
import { make } from "./dom.js";

export function drawCharts(task, samples, now) {
  if (!samples.length) {
    const why = task.State === "running" ? "Waiting for the first sample." : "The task is not running, so it uses nothing.";
    return make("p.quiet", why);
  }
  const spanMs = spanOf(samples, now);
  const drawChart = (title, field, format, leastTop, of) => {
    const values = samples.map((sample) => sample[field]).filter((value) => typeof value === "number");
    const top = Math.max(leastTop, ...values);
    const isRunning = task.State === "running";
    const latest = !values.length ? "not measured" : isRunning ? format(values.at(-1)) : "not running";
    return make(
      "figure.chart",
      { key: field },
      make("figcaption", make("span.quiet", title), make("span", make("b", latest), values.length && isRunning && make("span.quiet", of))),
      make(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        lines(samples, field, { now, spanMs, top }).map(drawLine),
      ),
      make(
        "div.range.quiet",
        make("span", `last ${duration(spanMs)}`),
        values.length && make("span", `peak ${format(Math.max(...values))}`),
      ),
    );
  };
  const limit = task.MemoryMB * 2 ** 20;
  return [
    drawChart("Cpu", "Cpu", percent, 100 * (task.Cores || 1), task.Cores > 1 ? ` of ${100 * task.Cores}%` : " of a cpu"),
    drawChart("Memory", "Memory", bytes, limit || 1, limit ? ` of ${bytes(limit)}` : ""),
    drawChart("Run-queue wait", "Wait", percent, 10, " of a cpu's time"),
  ];
}

function drawLine(points) {
  const text = (all) => all.map((point) => point.map((value) => value.toFixed(1))).join(" ");
  return [
    make("polygon", { points: text([[points[0][0], 100], ...points, [points.at(-1)[0], 100]]) }),
    make("polyline", { points: text([points[0], ...points]) }), // So that a lone sample is a dot.
  ];
}
