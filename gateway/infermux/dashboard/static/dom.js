// Building and updating elements. A string only ever becomes a text node or an attribute's value.

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "onkeydown", "onpointermove", "onpointerleave", "onblur"];

export const byId = (id) => document.getElementById(id);

// Create an element. `spec` is a tag with classes, such as "span.pill.good". A child that is
// neither a node nor a non-empty string is dropped.
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name === "style") {
      for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    } else if (HANDLERS.includes(name)) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  return element;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child instanceof Node || (typeof child === "string" && child))
    .map((child) => (child instanceof Node ? child : new Text(child)));
}

// Update `parent` to hold `children`. Existing nodes are reused, which keeps the focus, the
// selection and whatever is open. Siblings are matched by `data-key`, or else in order.
export function patch(parent, ...children) {
  keepingFocus(() => reconcile(parent, children));
}

// Make a change. If that removes or hides the element with the focus, focus the nearest box that is left around it.
export function keepingFocus(change) {
  const chain = [];
  for (let node = document.activeElement; node && node !== document.body; node = node.parentElement) chain.push(node);
  change();
  const hasMoved = ![chain[0], document.body].includes(document.activeElement);
  const nearest = chain.find((node) => node.isConnected && !node.closest("[hidden]"));
  if (hasMoved || !nearest || nearest === document.activeElement) return;
  if (nearest.tabIndex < 0) nearest.tabIndex = -1;
  nearest.focus({ preventScroll: true });
}

function reconcile(parent, children) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const wanted = nodes(children).map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    return old ? update(old, fresh) : fresh;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function update(old, fresh) {
  if (old instanceof Text) {
    if (!fresh.data.startsWith(old.data)) old.data = fresh.data;
    else if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length));
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || (name === "tabindex" && value === null) || value === old.getAttribute(name)) continue;
    // The content security policy forbids setting the attribute itself.
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  reconcile(old, [...fresh.childNodes]);
  return old;
}

// Like `patch`, but keep the box scrolled to its end unless the reader has scrolled away.
export function patchFollowing(box, ...children) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 48;
  patch(box, ...children);
  if (atEnd) box.scrollTop = box.scrollHeight;
}

export const pill = (text, tone = "plain") => h(`span.pill.${tone}`, text);
export const swatch = (colour) => h("i.swatch", { style: { "--colour": colour } });
export const options = (values, label = String) => values.map((value) => h("option", { value, "data-key": value }, label(value)));
export const empty = (text) => h("p.empty", text);

// The gateway's messages mark settings and commands with backticks.
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
