// The panel of an experiment in silico: the stimuli with the highest and lowest amplitude in a voxel or a region.

import * as api from "./api.js";
import { createAlert, createElement, createField, createPlaceholder, createSection, createSelect, createTable, formatNumber, setChildren } from "./dom.js";

const RANKED_COUNT = 6;
const PREVIEW_WIDTH = 128;
const CONTRAST_ARRAYS = ["contrast", "contrast_t", "contrast_q"];

export function createStimuliPanel({ result, selection }) {
  const placeholder = createPlaceholder("Select a voxel on the map.");
  const voxelView = selection.createView((voxelIndex) => renderVoxel(result, voxelIndex), placeholder);
  return [createSection("Stimuli by voxel", voxelView), result.arrays.region_amplitude && createRegionSection(result)];
}

async function renderVoxel(result, voxel) {
  const names = ["amplitude", "cv_r", "set_amplitude", ...CONTRAST_ARRAYS].filter((name) => name in result.arrays);
  const values = Object.fromEntries(await Promise.all(names.map(async (name) => [name, await api.fetchArray(result, name, { voxel })])));
  const createRows = (arrayNames) => result.arrays[arrayNames[0]].rows.map((label, index) => [label, ...arrayNames.map((name) => formatNumber(values[name][index]))]);
  return [
    createElement("p", {}, `Voxel ${voxel}. The model's cross-validated accuracy here is r = ${formatNumber(values.cv_r[0])}.`),
    await renderRanking(result, values.amplitude),
    values.set_amplitude && createTable(["Set", "Mean predicted amplitude (z)"], createRows(["set_amplitude"])),
    values.contrast && createTable(["Contrast", "Predicted difference (z)", "t across stimuli", "q across stimuli"], createRows(CONTRAST_ARRAYS)),
  ];
}

function createRegionSection(result) {
  const view = createElement("div", { "aria-live": "polite" });
  const select = createSelect([...result.arrays.region_amplitude.columns.entries()], 0, { onchange: updateView });
  async function updateView() {
    const regionIndex = select.value;
    const content = await api
      .fetchArray(result, "region_amplitude", { voxel: regionIndex })
      .then((amplitudes) => renderRanking(result, amplitudes))
      .catch((error) => createAlert(error.message));
    if (regionIndex === select.value) setChildren(view, content);
  }
  updateView();
  return createSection("Stimuli by region", createField("Region of the stimuli", select), view);
}

async function renderRanking(result, amplitudes) {
  if (Number.isNaN(amplitudes[0])) return createPlaceholder("The model makes no prediction here.");
  const indices = [...amplitudes.keys()].sort((a, b) => amplitudes[b] - amplitudes[a]);
  const count = Math.min(RANKED_COUNT, Math.ceil(indices.length / 2));
  const createCard = async (index) => {
    const name = result.arrays.amplitude.rows[index];
    const preview = await createPreview(result.provenance.parameters.stimuli[index], name);
    return createElement("figure", {}, preview, createElement("figcaption", {}, `${name}: ${formatNumber(amplitudes[index])}`));
  };
  const createGroup = async (title, groupIndices) =>
    groupIndices.length > 0 && [
      createElement("h3", {}, title),
      createElement("div", { class: "row", role: "group", "aria-label": title }, await Promise.all(groupIndices.map(createCard))),
    ];
  return Promise.all([
    createGroup("Highest predicted amplitude (z)", indices.slice(0, count)),
    createGroup("Lowest predicted amplitude (z)", indices.slice(count).slice(-RANKED_COUNT).reverse()),
  ]);
}

/** Returns null for a stimulus that has no file. */
async function createPreview(id, name) {
  if (!id.startsWith("video_")) return null;
  const { kind } = await api.fetchJson(`/videos/${id}`);
  if (kind === "image") return createElement("img", { src: `/videos/${id}/content`, alt: name, width: PREVIEW_WIDTH });
  // The server encodes an excerpt on request, so it is loaded only when it is played.
  return createElement("video", { src: `/videos/${id}/excerpt`, controls: true, preload: "none", width: 1.5 * PREVIEW_WIDTH, "aria-label": name });
}
