// One result: its summary, notes, maps, figures, tables and downloads.

import { createResultHeader } from "./actions.js";
import * as api from "./api.js";
import { createAlert, createDefinition, createElement, createLink, createNote, createSection, createTable } from "./dom.js";
import { createExportLinks } from "./export.js";
import { createMapSection } from "./map.js";
import { indexMaps } from "./map-data.js";
import { createPanels } from "./panels.js";
import { createVoxelSelection } from "./selection.js";
import { createSeriesSection, loadTimeSeries } from "./series.js";
import { createUrlWriter } from "./state.js";

const RESULT_ID_PATTERN = /^(model|network|evaluation|cross_validation|alignment)_[0-9a-f]+$/;

export async function renderResultView({ id, query, signal }) {
  const [result, description] = await Promise.all([`/results/${id}`, `/results/${id}/description`].map(api.fetchJson));
  const selection = createVoxelSelection();
  const voxelSections = result.space ? createVoxelSections({ result, selection, query, signal }).catch((error) => createAlert(error.message)) : null;
  const panels = createPanels({ result, description, selection, signal });
  const summary = createSummarySection(description);
  return [
    createResultHeader(result),
    result.notes.map(createNote),
    await voxelSections,
    await panels,
    await summary,
    createFigureSection(result, description),
    description.tables.map(({ title, columns, rows, note }) => createSection(title, createTable(columns, rows), note && createElement("small", {}, note))),
    createDownloadSection(result, description),
    createMethodsSection(result, description),
  ];
}

/** Returns the map and the time series. The URL stores their state, including the selected voxel and the time. */
async function createVoxelSections({ result, selection, query, signal }) {
  const [{ items }, timeSeries] = await Promise.all([api.fetchJson(`/results/${result.id}/maps`), loadTimeSeries(result)]);
  const [maps, clock, writeUrl] = [indexMaps(items), timeSeries?.clock, createUrlWriter(query, signal)];
  const [voxelIndex, seconds] = ["voxel", "time"].map((name) => Number.parseFloat(query.get(name)));
  if (Number.isInteger(voxelIndex) && voxelIndex >= 0 && voxelIndex < result.space.voxels) selection.select(voxelIndex);
  selection.subscribe((voxel) => writeUrl({ voxel }));
  if (Number.isFinite(seconds)) clock?.setTime(seconds);
  // The responses to a video start several seconds after it, so a map of its first volume would be blank.
  else if (items.some((spec) => spec.is_time_series)) clock.setTime(clock.times[clock.times.length >> 1]);
  clock?.subscribe(() => writeUrl({ time: clock.seconds }));
  return [
    maps.size > 0 && createMapSection({ result, maps, clock, selection, query, writeUrl, signal }),
    timeSeries && createSeriesSection({ ...timeSeries, selection, signal }),
  ];
}

async function createSummarySection({ facts, labels }) {
  const createResultLink = async (id) => createLink(`#/results/${id}`, (await api.fetchJson(`/results/${id}`)).title);
  const createEntry = async ([key, value]) => createDefinition(labels[key], RESULT_ID_PATTERN.test(value) ? await createResultLink(value).catch(() => value) : value);
  return createSection("Summary", createElement("dl", { class: "summary" }, await Promise.all(Object.entries(facts).map(createEntry))));
}

function createFigureSection(result, { main_figures, captions }) {
  const names = main_figures.filter((name) => !result.space || result.arrays[name]?.shape.length !== 1);
  const createFigure = (name) => {
    const image = createElement("img", { src: `/results/${result.id}/figures/${encodeURIComponent(name)}`, alt: captions[name], loading: "lazy" });
    return createElement("figure", {}, createElement("figcaption", {}, captions[name]), image, createExportLinks(result, name));
  };
  return names.length > 0 && createSection("Figures", names.map(createFigure));
}

function createMethodsSection(result, { methods }) {
  const provenance = createElement("pre", { tabindex: 0 }, JSON.stringify(result.provenance, null, 1));
  const details = createElement("details", {}, createElement("summary", {}, `Provenance of ${result.id}`), provenance);
  return methods && createSection("Methods", createElement("p", { class: "methods" }, methods), details);
}

function createDownloadSection(result, { captions }) {
  const createFileLink = (href, text) => [createElement("a", { href, download: true }, text), " "];
  const createFormatLinks = (name, format) =>
    format === "gifti"
      ? result.arrays[name].hemispheres.map((side) => createFileLink(api.buildArrayPath(result, name, { format, hemisphere: side }), `gifti-${side}`))
      : createFileLink(api.buildArrayPath(result, name, { format }), format);
  const formatShape = (shape) => shape.map((size) => size.toLocaleString()).join(" × ");
  const rows = Object.entries(result.arrays).map(([name, { shape, formats }]) => [captions[name], name, formatShape(shape), createElement("div", { class: "formats" }, formats.map((format) => createFormatLinks(name, format)))]);
  if (result.regions.length) rows.push(["Regions", "regions", `${result.regions.length} rows`, createFileLink(`/results/${result.id}/regions`, "csv")]);
  if (result.kind === "network" && result.provenance.inputs) rows.push(["Weights", "weights", "", createFileLink(`/networks/${result.id}/weights`, "safetensors")]);
  return rows.length > 0 && createSection("Downloads", createTable(["Content", "Name", "Shape", "Formats"], rows));
}
