// Builds and updates elements. Whatever the server sends is set as text, never as markup.

export const byId = (id) => document.getElementById(id);

export const count = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;

/** Children may be nested in arrays, and those that are false or null are left out. */
const present = (children) => children.flat(Infinity).filter((child) => child || child === "");

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), className && { className });
  made.append(...present(children));
  return made;
}

export const quiet = (text) => element("p", "quiet note", text);

export const shadowTag = () => element("span", "tag shadow", "shadow");

export function figure(name, value, className = "") {
  return element("div", "", element("dt", "", name), element("dd", className, value));
}

export function table(headings, rows) {
  const row = (tag, cells) =>
    element(
      "tr",
      "",
      cells.map((cell) => element(tag, "", cell)),
    );
  const body = element(
    "tbody",
    "",
    rows.map((cells) => row("td", cells)),
  );
  return element("table", "", element("thead", "", row("th", headings)), body);
}

export function button(text, onclick, disabled) {
  return Object.assign(element("button", "", text), { type: "button", onclick, disabled });
}

/** Changes only what differs, so that focus and selected text outlast each refresh. */
export function show(parent, ...children) {
  const fresh = element("div", "", children).childNodes;
  patchChildren(parent, [...fresh]);
}

function patchChildren(parent, children) {
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Element) patch(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
}

function patch(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === null) old.removeAttribute(name);
    else if (value !== old.getAttribute(name)) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  patchChildren(old, [...fresh.childNodes]);
}

/** Gives a menu these `[value, text]` pairs, and keeps its choice if that is among them. */
export function offer(select, choices) {
  const chosen = select.value;
  show(
    select,
    choices.map(([value, text]) => new Option(text, value)),
  );
  if (select.value === chosen) return;
  select.selectedIndex = Math.max(
    0,
    choices.findIndex(([value]) => value === chosen),
  );
}

export function onSubmit(form, act) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}
