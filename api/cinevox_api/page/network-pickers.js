// The controls that select one feature space, or several for a joint model.

import * as api from "./api.js";
import { fetchCollection } from "./changes.js";
import { createControl, getControlValues } from "./controls.js";
import { createElement } from "./dom.js";
import { createDropdown } from "./dropdown.js";
import { layOutControls } from "./forms.js";
import { createRepeater } from "./repeater.js";
import { buildOptions, SOURCES } from "./sources.js";

const HUB_NAME_PATTERN = /^(hf|timm|transcript):/;

/** Returns the stored networks, followed by the API's suggestions that are not stored yet. */
async function fetchNetworkOptions() {
  const [networks, fields] = await Promise.all([fetchCollection("/networks"), api.fetchSchemaFields("NetworkOptions")]);
  const suggestions = fields.find(({ name }) => name === "network").schema["x-suggestions"];
  const storedNames = new Set(networks.map(({ id }) => id.split("@")[0]));
  return [...buildOptions(networks.toReversed(), ({ title }) => title), ...suggestions.filter((id) => !storedNames.has(id)).map((id) => ({ id, text: id }))];
}

export async function createNetworkPicker(options) {
  const hubName = HUB_NAME_PATTERN.test(options.preset) ? options.preset : null;
  const preset = hubName ? undefined : options.preset;
  const picker = await createDropdown({ ...SOURCES.network, fetchOptions: fetchNetworkOptions }, { ...options, preset, hint: "Train or import others, or upload features." });
  const select = picker.element.querySelector("select");
  const updateSelect = () => (select.disabled = Boolean(nameInput.value.trim()));
  const nameInput = createElement("input", { value: hubName, placeholder: "Or hf:OWNER/NAME", "aria-label": "Another pretrained space", oninput: updateSelect });
  select.after(nameInput);
  updateSelect();
  return { ...picker, getValue: () => nameInput.value.trim() || picker.getValue() };
}

export function createSpacesPicker({ name, signal }) {
  async function createEntry() {
    const createSpaceControl = (field) => (field.name === "network" ? createNetworkPicker({ ...field, label: "Feature space", signal }) : createControl(field));
    const controls = await Promise.all((await api.fetchSchemaFields("NetworkOptions")).map(createSpaceControl));
    return { element: layOutControls(controls, ["network"], "Options of this space"), getValue: () => getControlValues(controls) };
  }
  const getDefaultLabel = ({ network }) => network.replace(/^uploaded:/, "").replace(/(@\w{7})\w{33}$/, "$1");
  return createRepeater({ name, label: "Feature spaces", hint: "They are fitted jointly, each with its own penalty." }, { noun: "space", createEntry, getDefaultLabel });
}
