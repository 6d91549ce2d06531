// DOM helpers. Strings are always inserted as text nodes, so user-supplied names cannot inject HTML.

let fieldCount = 0;

export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, ...children);
}

/** Flattens nested arrays in `children`, and skips falsy values other than 0. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const createSection = (title, ...children) => createElement("section", {}, createElement("h2", {}, title), children);
export const createPlaceholder = (...children) => createElement("p", { class: "placeholder" }, children);
export const createLink = (href, text) => createElement("a", { href }, text);
const formatCodeSpans = (text) => text.split("`").map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
export const createNote = (text) => createElement("p", { class: "note" }, formatCodeSpans(text));
export const createAlert = (message = "") => createElement("p", { class: "error", role: "alert" }, message);
export const createButton = (text, onclick, attributes) => createElement("button", { type: "button", onclick, ...attributes }, text);
export const createDefinition = (term, value) => createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, value));

export function createTable(columns, rows) {
  const createRow = (tag, cells) => createElement("tr", {}, cells.map((cell) => createElement(tag, {}, cell)));
  const body = createElement("tbody", {}, rows.map((cells) => createRow("td", cells)));
  return createElement("div", { class: "table", tabindex: 0 }, createElement("table", {}, createElement("thead", {}, createRow("th", columns)), body));
}

/** A table with one row per record. At narrow widths, each row is displayed as a block of labelled values. */
export function createRecordTable(columns, rows) {
  const container = createTable(columns, rows);
  container.classList.add("records");
  for (const cell of container.querySelectorAll("td")) cell.dataset.label = columns[cell.cellIndex];
  return container;
}

/** `tabs` are [href, text] pairs. */
export function createTabs(label, tabs, currentHref) {
  const createTab = ([href, text]) => createElement("a", { class: "button", href, "aria-current": href === currentHref && "page" }, text);
  return createElement("nav", { class: "row tabs", "aria-label": label }, tabs.map(createTab));
}

export function createField(label, input, hint) {
  input.id = `field-${fieldCount++}`;
  return createElement("div", { class: "field" }, createElement("label", { for: input.id }, label), input, hint && createElement("small", {}, hint));
}

/** `options` are [value, text] pairs. */
export function createSelect(options, selectedValue, attributes) {
  const createOption = ([value, text]) => createElement("option", { value: String(value), selected: String(value) === String(selectedValue) }, text);
  return createElement("select", attributes, options.map(createOption));
}

/** Runs `action`, and displays the message of its exception in the element `alert`. */
export async function runWithAlert(alert, action) {
  alert.textContent = "";
  try {
    await action();
  } catch (error) {
    alert.textContent = error.message;
  }
}

export const formatNumber = (value) => (Number.isNaN(value) ? "no value" : String(Number(value.toPrecision(3))));
export const formatTimestamp = (timestamp) => new Date(timestamp).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
