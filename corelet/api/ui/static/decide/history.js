// Each task's use over the last minutes. Only the page keeps it: an agent samples when it is asked.

export const KEPT_MS = 5 * 60e3;

const GAP_MS = 10e3; // No line is drawn between samples that are further apart.

const keyOf = (allocId, task) => `${allocId}/${task}`;

export const samplesOf = (history, allocId, task) => history.get(keyOf(allocId, task)) ?? [];

// A new history, with the samples that are new and without those that are too old.
export function withSamples(history, samples, now) {
  const kept = [...history].map(([key, all]) => [key, all.filter(({ Time }) => now - Time <= KEPT_MS)]);
  const fresh = new Map(kept.filter(([, all]) => all.length));
  for (const { Alloc, Task, ...sample } of samples) {
    const earlier = samplesOf(fresh, Alloc, Task);
    if (earlier.at(-1)?.Time !== sample.Time) fresh.set(keyOf(Alloc, Task), [...earlier, sample]);
  }
  return fresh;
}

// A chart spans one minute at first, and widens to what is kept.
export function spanOf(samples, now) {
  const minutes = Math.ceil((now - (samples[0]?.Time ?? now)) / 60e3);
  return Math.min(Math.max(minutes, 1) * 60e3, KEPT_MS);
}

// Unbroken lines of [x, y], both from 0 to 100, in which y falls as the value rises to `top`.
export function lines(samples, field, { now, spanMs, top }) {
  const found = [];
  let last = -Infinity;
  for (const sample of samples.filter((one) => typeof one[field] === "number")) {
    if (sample.Time - last > GAP_MS) found.push([]);
    last = sample.Time;
    found.at(-1).push([100 - (100 * Math.max(now - sample.Time, 0)) / spanMs, 100 - (100 * sample[field]) / top]);
  }
  return found;
}
