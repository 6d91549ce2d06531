// The layout, validation and submission of a form's controls.

import { getControlValues } from "./controls.js";
import { createAlert, createElement } from "./dom.js";
import { runAction } from "./feedback.js";

/** Displays the controls in `primaryNames` in that order, and the others in a collapsed section. */
export function layOutControls(controls, primaryNames, summaryText = "More options") {
  const createGrid = (group) => group.length > 0 && createElement("div", { class: "fields" }, group.map(({ element }) => element));
  const primaryGrid = createGrid([...new Set(primaryNames)].flatMap((name) => controls.filter((control) => control.name === name)));
  const secondaryGrid = createGrid(controls.filter(({ name }) => !primaryNames.includes(name)));
  return [primaryGrid, secondaryGrid && createElement("details", {}, createElement("summary", {}, summaryText), secondaryGrid)];
}

function revealElement(element) {
  for (let details = element.closest("details"); details; details = details.parentElement.closest("details")) details.open = true;
}

/** Reveals and focuses the first invalid input, and throws an error that names it. */
function validateForm(form) {
  const input = [...form.querySelectorAll(":invalid:not(fieldset)")].find((element) => !element.closest("[hidden]"));
  if (!input) return;
  revealElement(input);
  input.focus();
  throw new Error(`${input.ariaLabel ?? input.labels[0].textContent.trim()}: ${input.validationMessage}`);
}

/** `onSubmit(values)` runs for valid values, one call at a time. `header` precedes the controls. */
export function createForm({ header = null, controls, primaryNames, submitLabel, onSubmit }) {
  const alert = createAlert();
  const submitButton = createElement("button", { class: "primary", onclick: (event) => event.detail > 1 && event.preventDefault() }, submitLabel);
  const submitValues = async () => {
    validateForm(form);
    try {
      await onSubmit(getControlValues(controls));
    } catch (error) {
      for (const { name, element } of controls) if (error.message.includes(`\`${name}\``)) revealElement(element);
      throw error;
    }
  };
  const onsubmit = (event) => {
    event.preventDefault();
    runAction(submitButton, submitValues, alert);
  };
  // Enter in a picker's filter or row must not submit a selection that is incomplete.
  const onkeydown = (event) => event.key === "Enter" && event.target.matches("fieldset input") && event.preventDefault();
  const form = createElement("form", { novalidate: true, onsubmit, onkeydown }, header, layOutControls(controls, primaryNames), alert, createElement("p", {}, submitButton));
  return form;
}

export function setInputFiles(input, files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  input.files = transfer.files;
}

/** Returns the text or the files of each named input. */
export const captureFormState = (form) => new Map([...form.querySelectorAll("[name]")].map((input) => [input.name, input.files ? [...input.files] : input.value]));

export function restoreFormState(form, state) {
  for (const [name, value] of state) {
    const input = form.elements.namedItem(name);
    if (Array.isArray(value)) setInputFiles(input, value);
    else if (input.value !== value) input.value = value;
    else continue;
    if (value.length) revealElement(input);
  }
}
