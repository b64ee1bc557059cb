// The list of what needs attention.

import { addressOf } from "../decide/address.js";
import { plural } from "../decide/format.js";
import { isOver } from "../decide/health.js";
import { badge, byId, make, redraw } from "./dom.js";

const MOST_ITEMS = 8;

export function drawAttention(items, jobs, view) {
  const listed = view.all ? items : items.slice(0, MOST_ITEMS);
  const draw = ({ tone, kind, subject, text, opens }) =>
    make(
      `${opens ? "a" : "div"}.item`,
      { key: subject + (opens?.task ?? kind), href: opens && addressOf(view, opens), "data-shows": opens && placeOf(opens) },
      make("span", badge({ label: kind, tone })),
      make("b", subject),
      make("span.text", text),
    );
  const more = items.length - listed.length;
  const running = jobs.flatMap(({ allocs }) => allocs).filter((alloc) => !isOver(alloc)).length;
  byId("attention").dataset.tone = items[0]?.tone ?? "good";
  redraw(byId("verdict"), items.length ? "Needs attention" : "Nothing needs attention");
  redraw(byId("totals"), `${plural(jobs.length, "job")}, ${plural(running, "unfinished allocation")}`);
  redraw(
    byId("items"),
    listed.map(draw),
    more && make("a.more", { key: "", href: addressOf(view, { all: "1" }) }, `Show ${more} more`),
  );
}

const placeOf = (opens) => (opens.alloc ? "detail" : opens.job ? "job" : "cores");
