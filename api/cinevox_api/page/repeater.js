// The control for a JSON object of labelled entries, which the user adds and removes.

import { createButton, createElement, createField } from "./dom.js";
import { createActionButton } from "./feedback.js";

const INITIAL_ENTRY_COUNT = 2;

/** `createEntry()` returns {element, getValue()}. Labels are optional if `getDefaultLabel(value)` is given. */
export async function createRepeater({ name, label, hint }, { noun, createEntry, getDefaultLabel = null }) {
  const [container, entries] = [createElement("div", { class: "entries" }), new Set()];

  async function addEntry() {
    const labelInput = createElement("input", { required: !getDefaultLabel, pattern: ".*\\S.*", placeholder: getDefaultLabel && "Optional" });
    const entry = { ...(await createEntry()), labelInput };
    const removeEntry = () => {
      entries.delete(entry);
      element.remove();
    };
    const heading = createElement("div", { class: "row" }, createField(`Label of the ${noun}`, labelInput), createButton("Remove", removeEntry, { class: "borderless" }));
    const element = container.appendChild(createElement("div", { class: "entry" }, heading, entry.element));
    entries.add(entry);
  }

  function getValue() {
    if (!entries.size) throw new Error(`${label}: add at least one.`);
    const valuesByLabel = new Map();
    for (const entry of entries) {
      const value = entry.getValue();
      const entryLabel = entry.labelInput.value.trim() || getDefaultLabel(value);
      if (valuesByLabel.has(entryLabel)) throw new Error(`${label}: the label “${entryLabel}” occurs twice. Give each ${noun} a distinct label.`);
      valuesByLabel.set(entryLabel, value);
    }
    // The order sets the sign of a contrast, and a plain object would list integer keys first.
    return new Proxy(Object.fromEntries(valuesByLabel), { ownKeys: () => [...valuesByLabel.keys()] });
  }

  while (entries.size < INITIAL_ENTRY_COUNT) await addEntry();
  const element = createElement("fieldset", { class: "wide" }, createElement("legend", {}, label), createElement("small", {}, hint), container, createActionButton(`Add a ${noun}`, addEntry));
  return { name, element, getValue };
}
