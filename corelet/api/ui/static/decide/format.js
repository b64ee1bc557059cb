// Numbers and times as text. Every time is in UTC, as in the agent's own messages.

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const clock = (ms) => new Date(ms).toISOString().slice(11, 19);

export const dateAndClock = (ms) => `${new Date(ms).toISOString().slice(0, 10)} ${clock(ms)}`;

export function duration(ms) {
  const units = [["d", 864e5], ["h", 36e5], ["m", 6e4], ["s", 1e3]];
  const [unit, size] = units.find(([, size]) => ms >= size) ?? ["ms", 1];
  return `${rounded(ms / size)}${unit}`;
}

export const ago = (ms, now) => `${duration(Math.max(1, Math.round((now - ms) / 1e3)) * 1e3)} ago`;

export function bytes(count) {
  const units = [["TiB", 2 ** 40], ["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]];
  const [unit, size] = units.find(([, size]) => count >= size) ?? ["B", 1];
  return `${rounded(count / size)} ${unit}`;
}

export const percent = (value) => `${rounded(value)}%`;

export const cpuList = (cpus) => `cpu${/\D/.test(cpus) ? "s" : ""} ${cpus}`;

// A job or an allocation is named with its namespace, unless that is the default one.
export const inNamespace = (namespace, name) => (namespace === "default" ? name : `${namespace}/${name}`);

const rounded = (value) => Number(value.toFixed(value < 10 ? 1 : 0));
