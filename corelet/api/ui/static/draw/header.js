// The bar that stays in view: the node, the count of problems, and whether the data is live.

import { clock, duration } from "../decide/format.js";
import { badge, byId, make, redraw } from "./dom.js";

export function drawHeader({ Node, IsJoined }, items) {
  document.title = `${items.length ? `(${items.length}) ` : ""}${Node} · corelet`;
  redraw(byId("node"), make("b", Node), make("span.quiet", IsJoined ? "joined node" : "lone host"));
  redraw(byId("problems"), items.length && badge({ label: items.length, tone: items[0].tone }));
}

export function drawConnection(host, hasToken) {
  const isStale = !host.refusal && host.isStale;
  let status = host.overview ? { label: "live", tone: "good" } : { label: "connecting", tone: "plain" };
  if (isStale) status = { label: host.overview ? "stale" : "no answer", tone: "bad" };
  if (host.refusal) status = { label: "signed out", tone: "plain" };
  redraw(byId("link"), badge(status));
  document.body.classList.toggle("is-stale", isStale);
  byId("sign-out").hidden = !hasToken || Boolean(host.refusal);
  byId("stale").hidden = !isStale;
  if (!isStale) return;
  const why = host.error?.status ? `The agent says: ${host.error.message}` : "The agent does not answer.";
  redraw(byId("stale-why"), why);
  const age = duration(Math.round(host.ageMs / 1e3) * 1e3);
  redraw(byId("stale-age"), host.overview && `This is how it was at ${clock(host.now)} UTC, ${age} ago.`);
}
