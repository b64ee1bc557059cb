// Every element is made here, and text enters only through textContent.

export const byId = (id) => document.getElementById(id);

// `content` is a text, or a list of elements in which anything false is left out.
export function make(tag, classes = "", content = []) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  if (Array.isArray(content)) element.append(...content.filter(Boolean));
  else element.textContent = content;
  return element;
}

// `key` tells it from its neighbours, from one drawing to the next.
export function button(key, classes, content) {
  const element = make("button", classes, content);
  element.dataset.key = key;
  return element;
}

// Brings `parent` in line with `children`, and keeps the elements that it can. Replacing them
// would lose the focus, the selection, and a click that has begun.
export function redraw(parent, children) {
  const wanted = children.filter(Boolean);
  wanted.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (old.tagName !== child.tagName) old.replaceWith(child);
    else if (!old.isEqualNode(child)) update(old, child);
  });
  while (parent.children.length > wanted.length) parent.lastElementChild.remove();
}

function update(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value; // The policy forbids the attribute itself.
    else old.setAttribute(name, value);
  }
  if (!fresh.children.length || !old.children.length) old.textContent = "";
  if (fresh.children.length) redraw(old, [...fresh.children]);
  else old.textContent = fresh.textContent;
}

export function onChoice(parent, choose) {
  parent.addEventListener("click", (event) => {
    const chosen = event.target.closest("[data-key]");
    if (chosen) choose(chosen.dataset.key);
  });
}
