// The control that selects several stored resources.

import { renderOnChange } from "./changes.js";
import { createButton, createElement, createPlaceholder, setChildren } from "./dom.js";
import { formatCount } from "./formatting.js";

const MAX_RENDERED_ROW_COUNT = 300;
const MIN_FILTERED_ROW_COUNT = 6;

/** `serialize` receives {resource, getSpan()} for each selected resource, in the order of the list. */
export async function createChecklist(source, { name, label, hint = null, isRequired, presets = [], hasSpans = false, signal }, serialize) {
  const [list, status, selectedIds, rows] = [createElement("div", { class: "choices" }), createElement("small"), new Set(presets), new Map()];
  const filterInput = createElement("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: renderRows });
  const toolbar = createElement("div", { class: "row filter" }, filterInput, createButton("Choose all shown", selectMatches), createButton("Clear", clearSelection));
  let options = [];

  const listMatches = () => options.filter(({ text }) => text.toLowerCase().includes(filterInput.value.trim().toLowerCase()));
  const listMissingIds = () => [...selectedIds.difference(new Set(options.map(({ id }) => id)))];

  function selectMatches() {
    for (const { id } of listMatches()) selectedIds.add(id);
    renderRows();
  }

  function clearSelection() {
    selectedIds.clear();
    renderRows();
  }

  function getRow(id) {
    const onToggle = (isChecked) => {
      if (isChecked) selectedIds.add(id);
      else selectedIds.delete(id);
      renderStatus();
    };
    if (!rows.has(id)) rows.set(id, createRow(id, hasSpans, onToggle));
    return rows.get(id);
  }

  function renderStatus() {
    const matches = listMatches();
    const hiddenCount = selectedIds.difference(new Set([...matches.map(({ id }) => id), ...listMissingIds()])).size;
    const selectionText = selectedIds.size > 0 && `${selectedIds.size.toLocaleString()} selected${hiddenCount ? `, ${hiddenCount.toLocaleString()} hidden by the filter` : ""}. `;
    const truncationText = matches.length > MAX_RENDERED_ROW_COUNT && `“Choose all shown” selects all ${formatCount(matches.length, "item")}; the list has the first ${MAX_RENDERED_ROW_COUNT}. `;
    setChildren(status, selectionText, truncationText, hint);
  }

  function renderRows() {
    const entries = [...listMissingIds().map((id) => ({ id, text: `Not found: ${id}` })), ...listMatches().slice(0, MAX_RENDERED_ROW_COUNT)];
    const elements = entries.map(({ id, text }) => getRow(id).render(text, selectedIds.has(id)));
    toolbar.hidden = options.length < MIN_FILTERED_ROW_COUNT && !filterInput.value;
    setChildren(list, elements.length ? elements : createPlaceholder(options.length ? "Nothing matches the filter." : source.createEmptyHint()));
    renderStatus();
  }

  function getValue() {
    const [missingId] = listMissingIds();
    if (missingId) throw new Error(`${label}: ${missingId} has been deleted, or its id is incorrect. Deselect it.`);
    if (isRequired && !selectedIds.size) throw new Error(`${label}: select at least one.`);
    const selection = options.filter(({ id }) => selectedIds.has(id)).map(({ id, resource }) => ({ resource, getSpan: () => getRow(id).getSpan() }));
    return selection.length ? serialize(selection) : undefined;
  }

  await renderOnChange(source.fetchOptions, (newOptions) => {
    options = newOptions;
    renderRows();
  }, signal);
  return { name, element: createElement("fieldset", { class: "wide" }, createElement("legend", {}, label), toolbar, list, status), getValue };
}

function createRow(id, hasSpan, onToggle) {
  const [startInput, stopInput] = ["from", "to"].map((bound) => createElement("input", { type: "number", min: 0, step: "any", placeholder: `${bound} (s)`, "aria-label": `Use ${bound} second` }));
  const [checkbox, textContainer] = [createElement("input", { type: "checkbox" }), createElement("span")];
  const element = createElement("div", { class: "choice" }, createElement("label", {}, checkbox, textContainer), hasSpan && [startInput, stopInput]);
  const updateSpanInputs = () => (startInput.hidden = stopInput.hidden = !checkbox.checked);
  checkbox.onchange = () => {
    updateSpanInputs();
    onToggle(checkbox.checked);
  };
  const render = (text, isChecked) => {
    [textContainer.textContent, checkbox.checked] = [text, isChecked];
    updateSpanInputs();
    return element;
  };
  const getSpan = () => {
    // The form does not validate a row that the filter has removed from the document.
    if (startInput.validity.badInput || stopInput.validity.badInput) throw new Error(`${textContainer.textContent}: the span's start and stop must be numbers.`);
    return startInput.value || stopInput.value ? { recording: id, start: Number(startInput.value), stop: stopInput.value || null } : id;
  };
  return { render, getSpan };
}
