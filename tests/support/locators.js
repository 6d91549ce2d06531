// Resolves the locators of firefox.py in the document, with the matching rules of Playwright.

const ROLE_SELECTORS = {
  button: "button, input[type=file]",
  cell: "td",
  checkbox: "input[type=checkbox]",
  columnheader: "th",
  combobox: "select",
  dialog: "dialog",
  group: "fieldset, details",
  heading: "h1, h2, h3",
  img: "img",
  link: "a[href]",
  listitem: "li",
  navigation: "nav",
  option: "option",
  region: "section[aria-label]",
  row: "tr",
  searchbox: "input[type=search]",
  slider: "input[type=range]",
};

const normalizeText = (text) => text.replace(/\s+/g, " ").trim();

function matchesText(text, { value, isPattern, isExact }) {
  if (isPattern) return new RegExp(value).test(normalizeText(text));
  return isExact ? normalizeText(text) === value : normalizeText(text).toLowerCase().includes(value.toLowerCase());
}

function isVisible(element) {
  const { width, height } = element.getBoundingClientRect();
  return element.checkVisibility({ visibilityProperty: true }) && width > 0 && height > 0;
}

const getLabelText = (element) => element.ariaLabel ?? element.labels?.[0]?.textContent;
const getAccessibleName = (element) => getLabelText(element) ?? element.alt ?? (element.querySelector(":scope > legend") ?? element).textContent;

function applyStep(elements, { type, selector, role, text, index }) {
  const selectAll = (query) => [...new Set(elements.flatMap((root) => [...root.querySelectorAll(query)]))];
  const containsText = (element) => matchesText(element.textContent, text);
  if (type === "css") return selectAll(selector);
  if (type === "index") return elements.at(index) ? [elements.at(index)] : [];
  if (type === "filter") return elements.filter(containsText);
  if (type === "label") return selectAll("[aria-label], input, select, textarea").filter((element) => matchesText(getLabelText(element) ?? "", text));
  if (type === "text") return selectAll("body :not(script, noscript)").filter((element) => containsText(element) && ![...element.children].some(containsText));
  const candidates = selectAll(`[role=${role}], :is(${ROLE_SELECTORS[role] ?? ""}):not([role])`);
  return candidates.filter((element) => (element.closest("select") ?? element).checkVisibility() && (!text || matchesText(getAccessibleName(element), text)));
}

/** Returns the state of each element that `steps` select. */
function describeElements(steps) {
  return steps.reduce(applyStep, [document]).map((element) => ({
    element,
    text: normalizeText(element.textContent),
    value: element.value,
    attributes: Object.fromEntries([...element.attributes].map(({ name, value }) => [name, value])),
    visible: isVisible(element),
    enabled: !element.matches(":disabled, [aria-disabled=true], [inert] *"),
    checked: element.checked,
  }));
}
