// Wires the page together. It draws what `host` knows, in the view that the address names.

import { NO_ALLOC, addressOf, parseAddress } from "./decide/address.js";
import { needsAttention } from "./decide/attention.js";
import { opening } from "./decide/health.js";
import { filtered, jobsOf } from "./decide/jobs.js";
import { drawAttention } from "./draw/attention.js";
import { drawDetail } from "./draw/detail.js";
import { byId, redraw } from "./draw/dom.js";
import { drawConnection, drawHeader } from "./draw/header.js";
import { drawJobs } from "./draw/jobs.js";
import { LogView } from "./draw/log.js";
import { drawMap } from "./draw/map.js";
import { onArrows, onKeys, stepFocus } from "./keys.js";
import { forgetToken, hasToken, keepToken } from "./read/api.js";
import { Host } from "./read/host.js";
import { Poller } from "./read/poller.js";

const HOST_PAUSE_MS = 2000;
const LOG_PAUSE_MS = 1000;

let host = new Host();
let shown = { view: parseAddress(location.hash), jobs: [], items: [] };
let log = null;

function draw() {
  const isOpen = Boolean(host.overview) && !host.refusal;
  const isFirst = isOpen && byId("main").hidden;
  byId("main").hidden = byId("sections").hidden = !isOpen;
  drawConnection(host, hasToken());
  drawSignIn();
  if (!isOpen) return;

  const { overview, map, now } = host;
  const jobs = jobsOf(overview, now);
  const items = needsAttention({ jobs, host: overview.Host, map, now });
  let view = parseAddress(location.hash);
  const alloc = jobs.flatMap(({ allocs }) => allocs).find(({ ID }) => ID === view.alloc);
  if (alloc) view = withTaskAndLog(view, alloc);
  shown = { view, jobs, items, alloc };
  const restoreLog = holdLog();
  drawHeader(overview, items);
  drawAttention(items, jobs, view);
  drawMap(host, view);
  drawJobs(jobs, view, now);
  drawDetail(alloc, view, host);
  showLog(alloc && view);
  restoreLog();
  if (isFirst) reveal(view.alloc ? "detail" : view.job ? "job" : "");
}

// A log that is being read stays where it is when the parts above it grow, as they do while loading.
function holdLog() {
  const log = byId("log");
  const before = document.activeElement === log && log.getBoundingClientRect();
  if (!before || before.bottom < 0 || before.top > innerHeight) return () => {};
  return () => log.offsetParent && scrollBy(0, log.getBoundingClientRect().top - before.top);
}

// What the address leaves open is written into it, so that the log never changes under its reader.
function withTaskAndLog(view, alloc) {
  const usual = opening(alloc, host.now, view.task);
  if (usual.task === view.task && view.log) return view;
  const whole = { ...view, ...usual, log: view.log || usual.log };
  history.replaceState(null, "", addressOf(whole));
  return whole;
}

function showLog(view) {
  if (log && view && ["alloc", "task", "log"].every((part) => view[part] === log.view[part])) return;
  log?.close();
  log = view ? new LogView(view) : null;
  pollers.log.wake();
}

function drawSignIn() {
  const wasHidden = byId("sign-in").hidden;
  byId("sign-in").hidden = !host.refusal;
  if (!host.refusal || !wasHidden) return;
  showLog(null);
  redraw(byId("refusal"), hasToken() && host.refusal.message);
  byId("token").focus();
}

function go(changes, { replaces = false } = {}) {
  history[replaces ? "replaceState" : "pushState"](null, "", addressOf(shown.view, changes));
  onNewAddress();
}

function onNewAddress() {
  const cpu = shown.view.cpu;
  draw();
  if (shown.view.cpu !== cpu) pollers.reasons.wake();
}

// Scrolls to a part of the page, and puts the focus there.
function reveal(place) {
  const element = place === "job" ? document.querySelector(".job[aria-current] a") : place && byId(place);
  element?.focus?.({ preventScroll: true });
  element?.scrollIntoView?.({ block: place === "log" ? "nearest" : "start" });
}

// Opens the focused row's log, or else the open allocation's, or else the most urgent one.
function openLog() {
  const allocs = filtered(shown.jobs, shown.view.filter).flatMap(({ allocs }) => allocs);
  const focused = allocs.find(({ ID }) => ID === document.activeElement.dataset.key);
  const urgent = !shown.view.filter && shown.items.find(({ opens }) => opens?.alloc)?.opens;
  if (focused && focused.ID !== shown.alloc?.ID) go(opening(focused, host.now));
  else if (!shown.alloc && allocs.length) go(urgent || opening(allocs[0], host.now));
  reveal("log");
}

function closeAlloc() {
  const { alloc } = shown.view;
  if (!alloc) return;
  go(NO_ALLOC);
  document.querySelector(`a.alloc[data-key="${CSS.escape(alloc)}"]`)?.focus();
}

// `read` is given the host, which a sign-in may have replaced by the time that it returns.
const readThenDraw = (read) => async () => {
  if (host.refusal) return;
  await read(host);
  draw();
};

const pollers = {
  overview: new Poller(HOST_PAUSE_MS, readThenDraw((host) => host.readOverview())),
  load: new Poller(HOST_PAUSE_MS, readThenDraw((host) => host.readLoad())),
  reasons: new Poller(HOST_PAUSE_MS, async () => {
    if (shown.view.cpu) await readThenDraw((host) => host.readReasons(shown.view.cpu))();
  }),
  log: new Poller(LOG_PAUSE_MS, async () => {
    await log?.read(shown.alloc.Tasks.find(({ Name }) => Name === log.view.task).StartedAt > 0);
  }),
};
setInterval(() => drawConnection(host, hasToken()), 500);

addEventListener("hashchange", onNewAddress);
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href], [data-shows]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault(); // A browser scrolls to the top for an empty fragment.
  const { shows } = link.dataset;
  if (link.id === "close") return closeAlloc();
  if (link.href && link.hash !== location.hash) go(parseAddress(link.hash));
  if (link.matches(".cpu[aria-current]")) byId("why").scrollIntoView({ block: "nearest" });
  reveal(shows);
});

// One spell of typing is one step of the browser's history.
let isTyping = false;
byId("filter").addEventListener("blur", () => (isTyping = false));
addEventListener("hashchange", () => (isTyping = false));
byId("filter").addEventListener("input", () => {
  go({ filter: byId("filter").value }, { replaces: isTyping });
  isTyping = true;
});
byId("filter").addEventListener("keydown", ({ key }) => key === "Enter" && stepFocus(1));
byId("earlier").addEventListener("click", () => {
  log.askForEarlier();
  pollers.log.wake();
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(byId("token").value.trim());
  byId("sign-in").reset();
  host = new Host();
  draw();
  Object.values(pollers).forEach((poller) => poller.wake());
});
byId("sign-out").addEventListener("click", () => {
  forgetToken();
  location.reload(); // So that nothing which was read with the token is left.
});
onArrows(byId("map"));
onKeys({
  "/": () => byId("filter").focus(),
  j: () => stepFocus(1, shown.view.alloc),
  k: () => stepFocus(-1, shown.view.alloc),
  l: openLog,
  e: () => shown.alloc && go({ log: shown.view.log === "stdout" ? "stderr" : "stdout" }),
  Escape: closeAlloc,
});
