// The film beside the selected voxel's predicted and measured series.

import * as api from "./api.js";
import { createClock } from "./clock.js";
import { createElement, createPlaceholder, createSection } from "./dom.js";
import { createFilmPlayer } from "./film.js";
import { createLinePlot } from "./plots.js";

/** Returns {source, clock} for the result that has the time series of `result`, or null if there is none. */
export async function loadTimeSeries(result) {
  const source = result.kind === "maps" ? await api.fetchJson(`/results/${result.summary.evaluation}`) : result;
  if (!source.space || !source.arrays.prediction) return null;
  return { source, clock: createClock(await api.fetchJson(`/results/${source.id}/timeline`)) };
}

export function createSeriesSection({ source, clock, selection, signal }) {
  const film = createFilmPlayer(clock, signal);
  selection.subscribe(() => film?.load());
  const plot = selection.createView((voxelIndex) => plotResponses(source, clock, voxelIndex), createPlaceholder("Select a voxel to plot its response."));
  return createSection("Time series", createElement("div", { class: "series" }, film?.element, plot));
}

async function plotResponses(source, clock, voxelIndex) {
  const fetchColumn = (name) => (source.arrays[name] ? api.fetchArray(source, name, { voxel: voxelIndex }) : []);
  const [prediction, tail, measured] = await Promise.all(["prediction", "tail", "measured"].map(fetchColumn));
  if (prediction.every(Number.isNaN)) return createElement("p", { class: "muted" }, "This voxel was excluded from the model.");
  const lines = { Predicted: [...prediction, ...tail], ...(measured.length > 0 && { Measured: [...measured] }) };
  const title = lines.Measured ? "Predicted against measured (z)" : "Predicted response (z)";
  return createLinePlot(title, clock.times, lines, clock.runs.length > 1 ? "Seconds, with the test videos concatenated" : "Seconds", clock);
}
