// The request form of each analysis that the OpenAPI document declares.

import * as api from "./api.js";
import { createElement, createField, createPlaceholder, createSection, createSelect, createTabs } from "./dom.js";
import { createForm } from "./forms.js";
import { openJob } from "./jobs.js";
import { createFieldControl } from "./pickers.js";
import { canWrite } from "./session.js";

const DEFAULT_VALUES = { array: "r", network: "vgg16" };
const PRIMARY_NAMES = ["model", "mode", "network", "features", "video", "stimuli", "sets", "recordings", "recording", "evaluation"];
// Mutually exclusive groups of fields, for forms that have the first field of every mode. That field is required in its mode.
const MODE_GROUPS = [
  {
    label: "Kind of model",
    modes: { "One feature space": ["network", "frame_size", "sampling", "layers", "pooling", "precision"], "Joint: several feature spaces": ["features"] },
  },
  {
    label: "Kind of prediction",
    modes: {
      "Time series of one video": ["video", "tr"],
      "Amplitudes of clips or images": ["stimuli", "duration", "atlas", "groups"],
      "Contrast of labelled sets": ["sets", "contrasts", "duration", "atlas", "groups"],
    },
  },
];

/** Returns {name, label, path} of each analysis in the document's order, rotated to start at `fit`. */
async function fetchAnalyses() {
  const operations = Object.entries((await api.fetchOpenApi()).paths).filter(([, { post }]) => post?.["x-analysis"]);
  const analyses = operations.map(([path, { post }]) => ({ ...post["x-analysis"], path }));
  const fitIndex = analyses.findIndex(({ name }) => name === "fit");
  return [...analyses.slice(fitIndex), ...analyses.slice(0, fitIndex)];
}

const listModeKeys = ({ modes }) => Object.values(modes).map(([name]) => name);

/** Hides the controls of the modes that are not selected, which excludes them from the request. */
function createModeControl({ label, modes }, controls, initialMode) {
  const modeControls = controls.filter(({ name }) => Object.values(modes).flat().includes(name));
  const onchange = () => modeControls.forEach(({ name, element }) => (element.hidden = !modes[select.value].includes(name)));
  const select = createSelect(Object.keys(modes).map((mode) => [mode, mode]), initialMode, { onchange });
  onchange();
  return { name: "mode", element: createField(label, select), getValue: () => undefined };
}

async function createAnalysisForm({ path, label }, fields, query, signal) {
  const modeGroup = MODE_GROUPS.find((group) => listModeKeys(group).every((key) => fields.some(({ name }) => name === key)));
  const initialMode = Object.entries(modeGroup?.modes ?? {}).find(([, [name]]) => query.has(name))?.[0];
  const requiredNames = [...fields.filter(({ isRequired }) => isRequired).map(({ name }) => name), ...(modeGroup ? listModeKeys(modeGroup) : [])];
  for (const [name, value] of Object.entries(DEFAULT_VALUES)) if (requiredNames.includes(name) && !query.has(name)) query.set(name, value);
  const controls = await Promise.all(fields.map((field) => createFieldControl({ ...field, isRequired: requiredNames.includes(field.name) }, { path, query, signal })));
  const onSubmit = async (values) => openJob(await api.postJson(path, values), signal);
  return createForm({
    controls: modeGroup ? [createModeControl(modeGroup, controls, initialMode), ...controls] : controls,
    // A value from the URL is never inside the collapsed section.
    primaryNames: [...PRIMARY_NAMES, ...requiredNames, ...query.keys(), "atlas", "name"],
    submitLabel: label,
    onSubmit,
  });
}

export async function renderAnalysisView({ id = "fit", query, signal }) {
  const heading = createElement("h1", {}, "Analyse");
  if (!canWrite()) return [heading, createPlaceholder("This key can only read. Starting an analysis requires a key with the role “write”.")];
  const analyses = await fetchAnalyses();
  const analysis = analyses.find(({ name }) => name === id);
  if (!analysis) throw new Error(`There is no analysis “${id}”.`);
  const { description, fields } = await api.fetchRequestSchema(analysis.path);
  const tabs = createTabs("Analyses", analyses.map(({ name, label }) => [`#/analyse/${name}`, label]), `#/analyse/${id}`);
  return [heading, tabs, createSection(description.split("\n\n")[0].replaceAll("`", ""), await createAnalysisForm(analysis, fields, query, signal))];
}
