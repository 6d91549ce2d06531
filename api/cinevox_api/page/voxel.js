// The location and the values of the selected voxel.

import * as api from "./api.js";
import { createAlert, createDefinition, createElement, formatNumber, setChildren } from "./dom.js";
import { createLinePlot } from "./plots.js";
import { formatQuery } from "./state.js";

const MAX_LISTED_ROW_COUNT = 16;

/** Calls `onVolumeVoxel(coordinates)` when the user selects a voxel that lies in the volume. */
export function createVoxelDetails({ result, maps, selection, onVolumeVoxel }) {
  const locationView = createElement("div", { class: "location" });
  let atlas;

  async function showLocation(isNewSelection) {
    const [{ voxelIndex }, requestedAtlas] = [selection, atlas];
    if (voxelIndex === null || atlas === undefined) return;
    const location = await api.fetchJson(`/results/${result.id}/voxels/${voxelIndex}?${formatQuery({ atlas })}`).catch((error) => ({ error }));
    if (voxelIndex !== selection.voxelIndex || requestedAtlas !== atlas) return;
    setChildren(locationView, location.error ? createAlert(location.error.message) : [createElement("h2", {}, `Voxel ${voxelIndex}`), createElement("p", {}, formatLocation(location))]);
    if (isNewSelection && location.coordinates && !location.is_on_surface) onVolumeVoxel(location.coordinates);
  }

  function setAtlas(newAtlas) {
    if (newAtlas === atlas) return;
    atlas = newAtlas;
    showLocation(false);
  }

  selection.subscribe(() => showLocation(true));
  const valuesView = selection.createView((voxelIndex) => renderValues(result, maps, voxelIndex));
  return { element: [locationView, valuesView], setAtlas };
}

function formatLocation({ parcel, region, structure, vertex, coordinates, coordinate_space }) {
  const structureName = structure?.toLowerCase().replace(/(.*)_(left|right)$/, "$2 $1").replaceAll("_", " ");
  const millimeters = coordinates?.map((value) => String(Number(value.toFixed(1))).replace("-", "−")).join(", ");
  const position = coordinates && `${parcel ? "centre " : ""}${millimeters} mm (${coordinate_space ?? "the recording's coordinates"})`;
  return [...new Set([parcel, region]), structureName, vertex !== null && `vertex ${vertex}`, position].filter(Boolean).join(" · ");
}

async function renderValues(result, maps, voxelIndex) {
  const isListed = ({ array, row, is_time_series }) => !is_time_series && (row === null || result.arrays[array].shape[0] <= MAX_LISTED_ROW_COUNT);
  const specsByArray = Map.groupBy([...maps.values()].filter(isListed), ({ array }) => array);
  const defineValues = async ([array, specs]) => {
    const column = await api.fetchArray(result, array, { voxel: voxelIndex });
    const formatValue = (value, categories) => categories[value - 1] ?? formatNumber(value);
    return specs.map(({ label, row, categories }) => createDefinition(label, formatValue(column[row ?? 0], categories)));
  };
  const [definitions, plot] = await Promise.all([Promise.all([...specsByArray].map(defineValues)), result.arrays.accumulation && plotAccumulation(result, voxelIndex)]);
  return [createElement("dl", { class: "summary" }, definitions), plot];
}

async function plotAccumulation(result, voxelIndex) {
  const [column, styles] = await Promise.all([api.fetchArray(result, "accumulation", { voxel: voxelIndex }), api.fetchJson(`/results/${result.id}/styles`)]);
  const fractions = [0, ...column];
  if (fractions.some(Number.isNaN)) return createElement("p", { class: "muted" }, "This voxel was not mapped, so it has no accumulation curve.");
  return createLinePlot("Fraction accumulated", fractions.map((_, index) => index * styles.accumulation.step_seconds), { Fraction: fractions }, "Window into the past (s)");
}
