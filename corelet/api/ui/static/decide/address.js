// A view, and the fragment of the address that names it. A fragment never reaches the agent.

// `job` is the one whose allocations are all listed, and `all` lifts the limit on other lists.
const PARTS = ["filter", "cpu", "job", "all", "alloc", "task", "log"];

export function parseAddress(fragment) {
  const given = new URLSearchParams(fragment.replace(/^#/, ""));
  const view = Object.fromEntries(PARTS.map((part) => [part, given.get(part) ?? ""]));
  if (!/^\d{1,5}$/.test(view.cpu)) view.cpu = "";
  if (!["stdout", "stderr"].includes(view.log)) view.log = "";
  return view;
}

export function addressOf(view, changes = {}) {
  const changed = { ...view, ...changes };
  const pairs = PARTS.filter((part) => changed[part]).map((part) => [part, changed[part]]);
  return `#${new URLSearchParams(pairs)}`;
}

export const NO_ALLOC = { alloc: "", task: "", log: "" };
