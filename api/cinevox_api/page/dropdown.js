// The control that selects one stored resource.

import { renderOnChange } from "./changes.js";
import { createElement, createField, setChildren } from "./dom.js";

/** A selected id that `source` lacks stays selected and is invalid, so that no other resource replaces it. */
export async function createDropdown(source, { name, label, hint = null, isRequired, preset, signal }) {
  const select = createElement("select", { name, required: isRequired });
  const hintContainer = createElement("span");
  let options;

  function updateValidity() {
    const isMissing = select.value !== "" && !options.some(({ id }) => id === select.value);
    select.setCustomValidity(isMissing ? `This ${source.noun} has been deleted, or its id is incorrect. Choose another.` : "");
    hintContainer.className = isMissing ? "state-failed" : "";
    setChildren(hintContainer, isMissing ? select.validationMessage : options.length ? hint : source.createEmptyHint());
  }

  function renderOptions(newOptions) {
    const defaultId = isRequired && newOptions.length === 1 ? newOptions[0].id : "";
    const selectedId = options ? select.value : (preset ?? defaultId);
    options = newOptions;
    const entries = new Map([["", isRequired ? "Choose…" : "None"], ...options.map(({ id, text }) => [id, text])]);
    if (!entries.has(selectedId)) entries.set(selectedId, `Not found: ${selectedId}`);
    setChildren(select, [...entries].map(([value, text]) => createElement("option", { value }, text))).value = selectedId;
    updateValidity();
  }

  select.onchange = updateValidity;
  await renderOnChange(source.fetchOptions, renderOptions, signal);
  return { name, element: createField(label, select, hintContainer), getValue: () => select.value || undefined };
}
