// Every element is made here, and text enters the page only as a text node.

const SVG = ["svg", "polyline", "polygon", "line"];

export const byId = (id) => document.getElementById(id);

// `name` is a tag and its classes, as in "a.row". An object may come next, with the attributes. In
// it `key` tells the element from its neighbours, from one drawing to the next. The rest are texts,
// elements and lists of them, in which anything false is left out.
export function make(name, ...rest) {
  const [tag, ...classes] = name.split(".").filter(Boolean);
  const element = SVG.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const { key, style = {}, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  if (key !== undefined) element.dataset.key = key;
  for (const [property, value] of Object.entries(style)) element.style.setProperty(property, value);
  for (const [attribute, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) element.setAttribute(attribute, value);
  }
  for (const node of nodesOf(rest)) element.append(node);
  return element;
}

export const badge = ({ label, tone }) => make(`span.badge.${tone}`, label);

// Brings `parent` in line with `children`, and keeps the nodes that it can. Replacing them would
// lose the focus, the selection, and a click that has begun.
export function redraw(parent, ...children) {
  const olds = Map.groupBy(parent.childNodes, identity);
  for (const same of olds.values()) same.reverse();
  const nodes = nodesOf(children).map((fresh) => {
    const old = olds.get(identity(fresh))?.pop();
    if (old && !old.isEqualNode(fresh)) update(old, fresh);
    return old ?? fresh;
  });
  for (const unused of olds.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    // To move an element takes the focus from it, so the others move around that one.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

const nodesOf = (children) =>
  children
    .flat(Infinity)
    .filter(Boolean)
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // The policy forbids the attribute itself.
    else old.setAttribute(name, value);
  }
  redraw(old, [...fresh.childNodes]);
}
