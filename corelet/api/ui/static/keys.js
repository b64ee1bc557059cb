// The keyboard's shortcuts.

// `actions` are by key. While a field has the focus, only Escape is one.
export function onKeys(actions) {
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches?.("input");
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    if (isTyping) {
      if (event.key === "Escape") event.target.blur();
      return;
    }
    event.preventDefault();
    actions[event.key]();
  });
}

// Moves the focus to the next or the previous of the links that open an allocation.
export function stepFocus(step, openId) {
  const rows = [...document.querySelectorAll("a.alloc")];
  let index = rows.indexOf(document.activeElement);
  if (index < 0) index = rows.findIndex((row) => row.dataset.key === openId);
  rows[Math.min(Math.max(index + step, 0), rows.length - 1)]?.focus();
}

// The arrow keys go from cpu to cpu in the order in which they are drawn.
export function onArrows(map) {
  const steps = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };
  map.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(steps, event.key) || event.altKey) return;
    event.preventDefault();
    const cpus = [...map.querySelectorAll(".cpu")];
    cpus[cpus.indexOf(event.target) + steps[event.key]]?.focus();
  });
}
