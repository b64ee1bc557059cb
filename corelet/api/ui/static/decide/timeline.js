// Where a task's phases lie on its allocation's timeline.

const PHASE_AFTER = {
  Started: "running",
  Killing: "stopping",
  "Restart Signaled": "stopping",
  Terminated: "waiting",
  Restarting: "waiting",
};
const TICK_SPACING = 16; // Percent of the width.

// The percent of each moment. A gap is as wide as its logarithm, so that a start-up still shows
// beside a week of running.
export function scale(moments) {
  let total = 0;
  const sums = moments.map((ms, index) => {
    total += Math.log1p((ms - (moments[index - 1] ?? ms)) / 20);
    return [ms, total];
  });
  return new Map(sums.map(([ms, sum]) => [ms, (100 * sum) / (total || 1)]));
}

// The moments that get a label: the first, the last, and those between that have room.
export function ticks(percents) {
  let last = -Infinity;
  return [...percents.keys()].filter((ms, index) => {
    const percent = percents.get(ms);
    const hasRoom = percent - last >= TICK_SPACING && percent <= 100 - TICK_SPACING;
    if (hasRoom) last = percent;
    return hasRoom || index === percents.size - 1;
  });
}

export function phases(task, end) {
  const [found, events] = [[], task.Events];
  if (!events.length) return found;
  // Only the last ten events are kept, so the first may have come in the middle of a run.
  const next = events.find(({ Type }) => Type in PHASE_AFTER);
  const hadStarted = (task.StartedAt && task.StartedAt < events[0].Time) || task.Restarts;
  const wasRunning = hadStarted && events[0].Type !== "Received" && !["Started", "Restarting"].includes(next?.Type);
  let phase = wasRunning ? "running" : "waiting";
  events.forEach((event, index) => {
    const after = PHASE_AFTER[event.Type] ?? phase;
    if (after !== "stopping" || phase === "running") phase = after;
    const to = events[index + 1]?.Time ?? (task.State === "dead" ? event.Time : end);
    if (found.at(-1)?.phase === phase) found.at(-1).to = to;
    else if (to > event.Time) found.push({ phase, from: event.Time, to });
  });
  return found;
}
