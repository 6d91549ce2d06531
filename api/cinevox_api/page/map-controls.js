// The inputs of the map section. They report changes of settings, and display the state that they are given.

import { createTimeSlider } from "./clock.js";
import { getThresholdRule } from "./colors.js";
import { createButton, createElement, createField, createSelect, setChildren } from "./dom.js";

const AXES = ["x", "y", "z"];
const MAX_Q_OPTIONS = [["", "All"], [0.05, "q < 0.05"], [0.01, "q < 0.01"], [0.001, "q < 0.001"]];

const createNumberInput = (attributes) => createElement("input", { type: "number", step: "any", ...attributes });
const createCheckbox = (label, input) => createElement("label", { class: "checkbox" }, input, label);

/** Calls `onChange(changes)` with the settings that the user changed. */
export function createMapControls({ result, maps, clock, selection, onChange }) {
  const inputs = {
    map: createSelect([...maps].map(([key, { label }]) => [key, label])),
    threshold: createNumberInput({ placeholder: "None" }),
    max_q: createSelect(MAX_Q_OPTIONS),
    colormap: createSelect([]),
    low: createNumberInput(),
    high: createNumberInput(),
    atlas: createSelect([]),
  };
  for (const [name, input] of Object.entries(inputs)) input[name === "threshold" ? "oninput" : "onchange"] = () => onChange({ [name]: input.value });
  const sharedCheckbox = createElement("input", { type: "checkbox", onchange: () => onChange({ isShared: sharedCheckbox.checked }) });
  const outlinesCheckbox = createElement("input", { type: "checkbox", onchange: () => onChange({ outlines: String(outlinesCheckbox.checked) }) });
  const voxelInput = createElement("input", { type: "number", min: 0, max: result.space.voxels - 1, placeholder: "Click the map" });
  voxelInput.onchange = () => voxelInput.value && voxelInput.reportValidity() && selection.select(voxelInput.valueAsNumber);
  selection.subscribe((voxelIndex) => (voxelInput.value = voxelIndex));

  const atlasHint = result.space.kind === "array" && "With a brain atlas, value i is drawn on its i-th region, in the order of the labels.";
  const fields = {
    map: createField("Map", inputs.map),
    threshold: createField("Threshold", inputs.threshold),
    maxQ: createField("Voxels shown", inputs.max_q),
    time: clock && createField("Time", createTimeSlider(clock, clock.runs[0].tr)),
    voxel: createField("Voxel", voxelInput),
    colormap: createField("Colours", inputs.colormap),
    low: createField("Scale minimum", inputs.low),
    high: createField("Scale maximum", inputs.high),
    atlas: createField("Atlas", inputs.atlas, atlasHint),
    shared: createCheckbox("Use this scale for all results", sharedCheckbox),
    outlines: createCheckbox("Outline the regions", outlinesCheckbox),
  };
  fields.map.classList.add("double");
  const viewButtons = createElement("div", { class: "row views", role: "group", "aria-label": "View" });
  const sliceSliders = createSliceSliders(onChange);
  const createFieldset = (...children) => createElement("fieldset", { class: "map-fields", disabled: true }, children);
  const mapFieldset = createFieldset(fields.map, fields.threshold, fields.maxQ, fields.time, fields.voxel);
  const styleFieldset = createFieldset(fields.colormap, fields.low, fields.high, fields.atlas, createElement("div", { class: "double" }, fields.shared, fields.outlines));
  let displayedCatalog;

  function showCatalog({ catalog, views }) {
    displayedCatalog = catalog;
    const atlases = [...(result.space.kind === "array" || !catalog.atlas ? [["", "Default"]] : []), ...catalog.atlases.map(({ id, name }) => [id, name])];
    setChildren(inputs.atlas, ...createSelect(atlases).children);
    setChildren(inputs.colormap, ...createSelect(catalog.colormaps.map((name) => [name, name])).children);
    setChildren(viewButtons, Object.entries(views).map(([view, label]) => createButton(label, () => onChange({ view }), { value: view })));
    viewButtons.hidden = viewButtons.children.length === 1;
    fields.atlas.hidden = catalog.atlases.length === 0;
  }

  /** Sets the inputs that the user types in. */
  function showSettings(settings) {
    for (const name of ["map", "threshold", "max_q", "low", "high"]) inputs[name].value = settings[name] ?? "";
    sharedCheckbox.checked = Boolean(settings.isShared);
  }

  /** Sets the inputs whose values the server resolves, and hides those that do not apply. */
  function showDisplay(display) {
    const { settings, spec, catalog, viewName, scale, view } = display;
    if (catalog !== displayedCatalog) showCatalog(display);
    [inputs.colormap.value, inputs.atlas.value] = [scale.colormap, catalog.atlas ?? ""];
    [inputs.low.placeholder, inputs.high.placeholder] = [scale.low, scale.high];
    inputs.threshold.title = getThresholdRule(scale).hint;
    outlinesCheckbox.checked = settings.outlines ? settings.outlines === "true" : viewName === "flat";
    fields.outlines.hidden = !view || !(catalog.atlas || result.space.kind === "parcels");
    fields.low.hidden = fields.high.hidden = fields.shared.hidden = scale.categories.length > 0;
    fields.maxQ.hidden = !spec.q_array;
    if (fields.time) fields.time.hidden = !spec.is_time_series;
    for (const button of viewButtons.children) button.ariaPressed = String(button.value === viewName);
    sliceSliders.showPosition(view?.position, catalog.slice_ranges);
    mapFieldset.disabled = styleFieldset.disabled = false;
  }

  return { mapFieldset, viewButtons, sliceSliders: sliceSliders.element, styleFieldset, showSettings, showDisplay };
}

function createSliceSliders(onChange) {
  let position;
  const sliders = AXES.map((axis) => {
    const oninput = ({ target }) => onChange(Object.assign(position, { [axis]: target.value }));
    return createElement("input", { type: "range", oninput });
  });
  const labels = ["Sagittal slice", "Coronal slice", "Axial slice"];
  const element = createElement("div", { class: "slice-sliders", hidden: true }, sliders.map((slider, index) => createField(labels[index], slider)));

  function showPosition(coordinates, ranges) {
    element.hidden = !coordinates;
    if (!coordinates) return;
    position = Object.fromEntries(AXES.map((axis, index) => [axis, coordinates[index]]));
    sliders.forEach((slider, index) => {
      // The maximum has a margin, since rounding could otherwise exclude the last slice.
      Object.assign(slider, ranges[index], { max: ranges[index].max + ranges[index].step / 100 });
      if (!slider.matches(":active")) slider.value = coordinates[index];
    });
  }

  return { element, showPosition };
}
