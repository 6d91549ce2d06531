// The panel of a tuning result: what drives the selected voxel or a region.

import { fetchJson } from "./api.js";
import { createAlert, createDefinition, createElement, createField, createNote, createPlaceholder, createSection, createSelect, createTable, formatNumber, setChildren } from "./dom.js";

const IMAGE_HEIGHT = 180;
const ROW_STYLE = { display: "flex", flexWrap: "wrap", gap: "1rem", alignItems: "flex-start" };

export function createTuningPanel({ result, selection }) {
  const view = createElement("div", { "aria-live": "polite" }, createPlaceholder("Select a voxel on the map."));
  const options = [["", "Selected voxel"], ...result.regions.map(({ region }) => [region, region])];
  const regionSelect = createSelect(options, "", { onchange: () => showProfile(regionSelect.value) });
  let requestCount = 0;

  async function showProfile(region) {
    if (!region && selection.voxelIndex === null) return;
    const requestNumber = ++requestCount;
    const query = new URLSearchParams(region ? { region } : { voxel: selection.voxelIndex });
    const content = await fetchJson(`/results/${result.id}/tuning?${query}`).then(
      (profile) => renderProfile(profile, region || `Voxel ${selection.voxelIndex}`, result.summary.aspect_ratio),
      (error) => createAlert(error.message),
    );
    if (requestNumber === requestCount) setChildren(view, content);
  }

  selection.subscribe(() => {
    regionSelect.value = "";
    showProfile("");
  });
  return createSection("Tuning", result.regions.length > 0 && createField("Region", regionSelect), view);
}

function renderProfile(profile, title, aspectRatio) {
  const heading = createElement("h3", {}, title);
  const layers = Object.entries(profile.layer_fraction);
  if (!layers.length) return [heading, createNote("No tuning: it was not requested, or the model does not predict it well enough.")];
  const layerTable = createTable(["Layer", "Fraction of the predicted variance"], layers.map(([name, fraction]) => [name, fraction.toFixed(2)]));
  return [
    heading,
    createRow(profile.receptive_field && renderReceptiveField(profile, aspectRatio), layers.length > 1 && layerTable),
    createRow(renderColumns("Largest positive weights", profile.positive_columns), renderColumns("Largest negative weights", profile.negative_columns)),
    renderClips("Clips that drive it most", profile.most, profile.videos),
    renderClips("Clips that drive it least", profile.least, profile.videos),
  ];
}

/** Styles are set as properties, because the content security policy forbids `style` attributes. */
function createRow(...children) {
  const row = createElement("div", {}, children);
  Object.assign(row.style, ROW_STYLE);
  return row;
}

function renderReceptiveField(profile, aspectRatio) {
  const rows = profile.receptive_field;
  const maximum = Math.max(...rows.flat());
  const pixels = rows.flat().flatMap((value) => [...Array(3).fill((255 * value) / maximum), 255]);
  const canvas = createElement("canvas", { width: rows.length, height: rows.length, role: "img", "aria-label": "Receptive field in the frame" });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), rows.length), 0, 0);
  Object.assign(canvas.style, { width: `${IMAGE_HEIGHT * aspectRatio}px`, maxWidth: "100%", aspectRatio: String(aspectRatio) });
  const formatPosition = (value, error) => (value === null ? "not determined" : value.toFixed(2) + (error === null ? "" : ` ± ${error.toFixed(2)}`));
  const definitions = [
    createDefinition("x (right)", formatPosition(profile.x, profile.x_error)),
    createDefinition("y (up)", formatPosition(profile.y, profile.y_error)),
    createDefinition("Size (SD)", formatPosition(profile.size, null)),
  ];
  return createElement("div", {}, canvas, createElement("dl", {}, definitions), createElement("small", {}, "In frame heights, from the frame's center."));
}

function renderColumns(title, columns) {
  if (!columns.length) return null;
  const rows = columns.map(({ name, weight, standardized }) => [name, formatNumber(weight), standardized === null ? "" : formatNumber(standardized)]);
  return createElement("div", {}, createElement("h4", {}, title), createTable(["Column", "z per unit", "z per SD"], rows));
}

function renderClips(title, clips, videos) {
  if (!clips.length) return null;
  const figures = clips.map(({ video, start, duration, response }) => {
    const caption = `${videos[video]?.name ?? video}, ${start.toFixed(1)} to ${(start + duration).toFixed(1)} s: z = ${response.toFixed(2)}`;
    const source = `/videos/${video}/excerpt?${new URLSearchParams({ start, duration })}`;
    // The server encodes an excerpt on request, so only the first of each list is loaded in advance.
    const preload = start === clips[0].start ? "metadata" : "none";
    const player = videos[video]?.has_file && createElement("video", { src: source, controls: true, loop: true, preload, width: 200, "aria-label": caption });
    const figure = createElement("figure", {}, player, createElement("figcaption", {}, caption));
    Object.assign(figure.style, { width: "200px", margin: "0" });
    return figure;
  });
  return [createElement("h4", {}, title), createRow(figures)];
}
