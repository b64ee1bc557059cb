// Reads the map: whose time each cpu spends, and which cpus are noisy.

import { cpuList, percent } from "./format.js";

const INTRUDERS = { Others: "other processes", Interrupts: "interrupts", Steal: "the hypervisor" };

export const cpusOf = (map) => map.Groups.flatMap(({ Cores }) => Cores.flat());

export const ownerName = (owner) => `${owner.Alloc}/${owner.Task}`;

// The percents of a cpu's time, by kind. Only on a reserved cpu is it known whose the time is.
export function timeOf({ Load, Time }) {
  if (!Time) return { busy: Load };
  const intruder = Object.keys(INTRUDERS).reduce((sum, field) => sum + Time[field], 0);
  return { owner: Time.Owner, borrower: Time.Borrowers, intruder };
}

export function meanTime(cpus) {
  const mean = {};
  for (const [kind, value] of cpus.flatMap((cpu) => Object.entries(timeOf(cpu)))) {
    mean[kind] = (mean[kind] ?? 0) + value / cpus.length;
  }
  return mean;
}

export const describeTime = (time) =>
  Object.entries(time)
    .filter(([, value], index) => !index || value >= 0.5)
    .map(([kind, value]) => `${kind} ${percent(Math.round(value))}`)
    .join(", ");

// One item for each owner that has a noisy cpu.
export function noisyCores(map) {
  const noisy = Map.groupBy(cpusOf(map).filter(({ Noisy }) => Noisy), ({ Owner }) => Owner);
  return map.Owners.filter(({ Key }) => noisy.has(Key)).map((owner) => {
    const cpus = noisy.get(owner.Key);
    const [worst] = cpus.toSorted((left, right) => timeOf(right).intruder - timeOf(left).intruder);
    const taken = Object.entries(INTRUDERS)
      .filter(([field]) => worst.Time?.[field] >= 1)
      .map(([field, who]) => `${percent(Math.round(worst.Time[field]))} to ${who}`);
    const causes = owner.NoiseCauses.map((field) => INTRUDERS[field]).join(" and ");
    const now = taken.length ? `Cpu ${worst.ID} loses ${taken.join(" and ")}.` : `It has lost time to ${causes}.`;
    return {
      tone: "warn",
      kind: cpus.length > 1 ? "Noisy cores" : "Noisy core",
      subject: `${ownerName(owner)}, ${cpuList(owner.Noisy)}`,
      text: `${now} To find the cause, run: corelet cores noise ${worst.ID}`,
      opens: { cpu: String(worst.ID) },
    };
  });
}

// The numbers in a list such as "0-3,8".
export const parseCpus = (text) =>
  text.split(",").filter(Boolean).flatMap((range) => {
    const [first, last = first] = range.split("-").map(Number);
    return Array.from({ length: last - first + 1 }, (_, index) => first + index);
  });
