// The machine: sockets, NUMA nodes, L3 groups and cores, with each cpu's owner and time.

import { addressOf } from "../decide/address.js";
import { cpusOf, describeTime, meanTime, ownerName, parseCpus, timeOf } from "../decide/cpus.js";
import { bytes, cpuList, plural } from "../decide/format.js";
import { byId, make, redraw } from "./dom.js";

const HUES = [210, 150, 275, 45, 185, 320, 90, 240]; // No red, which is the intruder's.
const MARKS = { shared: "·", unusable: "×", offline: "–" };
const KINDS = { owner: "owner", borrower: "borrower", intruder: "intruder", busy: "any use of a shared cpu" };
const FEW_CPUS = 16; // Up to this many, each is drawn larger.
const MANY_CPUS = 96; // Over this many, they are drawn closer.

export function drawMap({ map, whyNoMap, reasons }, view) {
  byId("machine").hidden = !map;
  redraw(byId("shortfalls"), map?.Shortfalls.map((text) => make("li", text)));
  redraw(byId("counts"), map ? countsOf(map) : whyNoMap || "Measuring…");
  if (!map) return;

  const cpus = cpusOf(map);
  const byOwner = Map.groupBy(cpus, ({ Owner }) => Owner);
  const owners = new Map(
    map.Owners.map((owner, index) => [owner.Key, { ...owner, hue: HUES[index % HUES.length], cpus: byOwner.get(owner.Key) ?? [] }]),
  );
  const drawCore = (core) => make("div.core", core.map((cpu) => drawCpu(cpu, owners.get(cpu.Owner), view)));
  const drawGroup = ({ L3, Efficiency, Cores }) =>
    make(
      "div.group",
      make("div.label", [L3 !== null && `L3 ${L3}`, Efficiency && "efficiency cores"].filter(Boolean).join(" · ")),
      make("div.cores", Cores.map(drawCore)),
    );
  const drawNodes = (groups) => boxes(groups, "NumaNode", "numa", "NUMA node", (all) => all.map(drawGroup));
  const offline = parseCpus(map.Offline.Cpus).map((ID) => drawCpu({ ID, State: "offline" }, null, view));
  byId("machine").dataset.size = cpus.length <= FEW_CPUS ? "few" : cpus.length > MANY_CPUS ? "many" : "";
  redraw(
    byId("map"),
    boxes(map.Groups, "Socket", "socket", "Socket", drawNodes),
    offline.length && make("div.socket.apart", { key: "offline" }, make("div.label", "Offline"), make("div.cores", offline)),
  );
  // Only one cpu is a stop of the Tab key, and the arrow keys reach the others.
  (byId("map").querySelector("[aria-current]") ?? byId("map").querySelector(".cpu")).tabIndex = 0;
  redraw(byId("map-legend"), Object.entries(KINDS).map(([kind, text]) => make("span", make(`i.${kind}`), text)));
  redraw(byId("memory"), drawMemory(map.Memory));
  redraw(byId("owners"), [...owners.values()].map((owner) => drawOwner(owner, view)), drawRest(map));
  redraw(byId("why"), view.cpu ? drawReasons(view.cpu, cpus, reasons) : make("p.quiet", "Choose a cpu to see who has it, and why."));
}

function countsOf(map) {
  const counts = ["Reserved", "Shared", "Unusable", "Offline"]
    .filter((name, index) => index < 2 || map[name].Count)
    .map((name) => `${map[name].Count} ${name.toLowerCase()}`);
  if (map.Waiting) counts.push(`${plural(map.Waiting, "allocation")} waiting for cpus`);
  return `${counts.join(", ")} · isolation ${map.Level}`;
}

// One labelled box for each value of `field`.
const boxes = (groups, field, kind, label, drawInside) =>
  [...Map.groupBy(groups, (group) => group[field])].map(([id, inside]) =>
    make(`div.${kind}`, { key: id }, id !== null && make("div.label", `${label} ${id}`), make("div.inside", drawInside(inside))),
  );

const drawTime = (time) =>
  make("span.time", Object.entries(time).map(([kind, value]) => make(`i.${kind}`, { style: { width: `${Math.round(value)}%` } })));

function drawCpu(cpu, owner, view) {
  const [id, time] = [String(cpu.ID), cpu.State === "offline" ? {} : timeOf(cpu)];
  const facts = [owner ? ownerName(owner) : cpu.State, describeTime(time), cpu.Lent && "lent", cpu.Noisy && "noisy"];
  const title = `cpu ${id}: ${facts.filter(Boolean).join(", ")}`;
  return make(
    `a.cpu.${cpu.State}.${cpu.Noisy ? "noisy" : ""}`,
    {
      key: id,
      href: addressOf(view, { cpu: id === view.cpu ? "" : id }),
      title,
      "aria-label": title,
      "aria-current": id === view.cpu && "true",
      tabindex: -1,
      style: owner ? { "--hue": owner.hue } : {},
    },
    make("small", id),
    make("b", cpu.Owner ?? MARKS[cpu.State]),
    drawTime(time),
  );
}

function drawMemory({ Total, Available, Used }) {
  return [
    make("div.heading", make("h3", "Memory"), make("span.quiet", `${bytes(Used)} of ${bytes(Total)} in use, ${bytes(Available)} available`)),
    drawTime({ busy: (100 * Used) / Total }),
  ];
}

function drawOwner(owner, view) {
  const facts = [
    owner.Cpus ? cpuList(owner.Cpus) : "no cpu",
    describeTime(meanTime(owner.cpus)),
    owner.Lent && "lends",
    owner.State !== "running" && owner.State,
  ];
  return make(
    "a.holder",
    {
      key: `${owner.AllocID}/${owner.Task}`,
      href: addressOf(view, { alloc: owner.AllocID, task: owner.Task, log: "" }),
      "data-shows": "detail",
      style: { "--hue": owner.hue },
    },
    drawHolder("reserved", owner.Key, ownerName(owner), facts),
  );
}

function drawRest({ Shared, Sharers, Unusable, Offline }) {
  const draw = (state, name, { Count, Cpus, Load }) =>
    Count && make("div.holder", drawHolder(state, MARKS[state], name, [cpuList(Cpus), state !== "offline" && `busy ${Load}%`]));
  return [
    draw("shared", `Shared by ${plural(Sharers.length, "task")}`, Shared),
    draw("unusable", "Not for tasks", Unusable),
    draw("offline", "Offline", Offline),
  ];
}

const drawHolder = (state, mark, name, facts) => [
  make(`b.key.${state}`, mark),
  make("span", make("span.name", name), " ", make("span.quiet", facts.filter(Boolean).join(" · "))),
];

function drawReasons(id, cpus, reasons) {
  if (reasons?.cpu !== id) return make("p.quiet", "Loading…");
  const cpu = cpus.find(({ ID }) => String(ID) === id);
  const row = (label, text) => [make("dt", label), make("dd", text)];
  return reasons.answers.map(({ Summary, Reasons }) => [
    make("h3", Summary),
    make("dl", cpu && row(`Cpu ${id} now`, describeTime(timeOf(cpu))), Reasons.map(({ Label, Text }) => row(Label, Text))),
  ]);
}
