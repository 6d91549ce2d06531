// The map section of a result. The picture, its caption, the export links and the URL always describe one loaded display.

import { createRotatableViewer } from "./brain.js";
import { computeColorIndices, createLegend, getThresholdRule } from "./colors.js";
import { createAlert, createElement, createSection, setChildren } from "./dom.js";
import { createMapExportLinks } from "./export.js";
import { createMapControls } from "./map-controls.js";
import { createMapLoader, getDefaultMapKey } from "./map-data.js";
import { createScatterViewer } from "./plots.js";
import { deleteSharedScale, loadSharedScale, saveSharedScale } from "./state.js";
import { createPanelViewer } from "./viewer.js";
import { createVoxelDetails } from "./voxel.js";

const URL_SETTINGS = ["map", "view", "colormap", "low", "high", "threshold", "max_q", "atlas", "outlines", "x", "y", "z"];
const VIEWERS = { rotatable: createRotatableViewer, scatter: createScatterViewer };

/** Returns the settings that selecting the map `key` resets: its shared color scale if there is one, and no threshold. */
function getMapSettings(maps, key) {
  const { quantity, categories } = maps.get(key);
  const sharedScale = categories.length === 0 && loadSharedScale(quantity);
  return { map: key, threshold: "", colormap: "", low: "", high: "", ...sharedScale, isShared: Boolean(sharedScale) };
}

/** A color scale in the URL overrides the shared one, and does not replace it. */
function readUrlSettings(maps, query, defaultKey) {
  const settings = getMapSettings(maps, maps.has(query.get("map")) ? query.get("map") : defaultKey);
  const urlSettings = Object.fromEntries(URL_SETTINGS.filter((name) => name !== "map" && query.has(name)).map((name) => [name, query.get(name)]));
  for (const name of ["threshold", "max_q"]) if (!Number.isFinite(Number(urlSettings[name] ?? 0))) delete urlSettings[name];
  const hasOwnScale = ["colormap", "low", "high"].some((name) => name in urlSettings && urlSettings[name] !== String(settings[name]));
  return { ...settings, ...(hasOwnScale && { colormap: "", low: "", high: "", isShared: false }), ...urlSettings };
}

export function createMapSection({ result, maps, clock, selection, query, writeUrl, signal }) {
  const [alert, viewport] = [createAlert(), createElement("div", { class: "viewport", "aria-busy": "true" })];
  const [legend, exportLinks] = [createElement("div", { class: "color-bar" }), createElement("div")];
  const controls = createMapControls({ result, maps, clock, selection, onChange: changeSettings });
  const voxelDetails = createVoxelDetails({ result, maps, selection, onVolumeVoxel: ([x, y, z]) => display && changeSettings({ x, y, z }) });
  const loadDisplay = createMapLoader(result, maps);
  const getVolumeIndex = () => clock?.getVolumeIndex();
  const defaultSettings = { ...getMapSettings(maps, getDefaultMapKey(maps, result.summary)), volume: getVolumeIndex() };
  /** @type {Record<string, any>} */
  let settings = { ...readUrlSettings(maps, query, defaultSettings.map), volume: getVolumeIndex() };
  let [display, viewer, viewerSource, viewerController, isLoading] = [null, null, null, new AbortController(), false];

  function changeSettings(changes) {
    if (changes.isShared === false) deleteSharedScale(display.spec.quantity);
    settings = { ...settings, ...changes, ...(changes.map && getMapSettings(maps, changes.map)) };
    if (changes.map) controls.showSettings(settings);
    alert.textContent = "";
    loadLatestSettings();
  }

  /** One load runs at a time, so that a dragged slider or a playing film skips intermediate states. */
  async function loadLatestSettings() {
    if (isLoading) return;
    [isLoading, viewport.ariaBusy] = [true, "true"];
    for (let loadedSettings = null; loadedSettings !== settings && !signal.aborted; ) {
      loadedSettings = settings;
      try {
        await showDisplay(await loadDisplay(loadedSettings));
      } catch (error) {
        alert.textContent = error.message;
        if (settings === loadedSettings) restoreSettings();
      }
    }
    [isLoading, viewport.ariaBusy] = [false, "false"];
  }

  /** After a failure, returns to the displayed settings, or to the defaults if those of the URL failed. */
  function restoreSettings() {
    // An invalid range stays in its inputs, since the user may be about to change its other end.
    const hasNewRange = display?.settings.map === settings.map && ["low", "high"].some((name) => settings[name] !== display.settings[name]);
    if (hasNewRange) return;
    settings = display?.settings ?? defaultSettings;
    controls.showSettings(settings);
  }

  async function showDisplay(newDisplay) {
    const source = newDisplay.view ?? `${newDisplay.viewName} ${newDisplay.catalog.atlas}`;
    if (source !== viewerSource) await replaceViewer(newDisplay, source);
    display = newDisplay;
    const { spec, values, qValues, scale, view } = display;
    const threshold = display.settings.threshold === "" ? null : Number(display.settings.threshold);
    const maxQ = Number(display.settings.max_q);
    const colorIndices = computeColorIndices(qValues ? values.map((value, index) => (qValues[index] < maxQ ? value : Number.NaN)) : values, scale, threshold);
    viewer.drawMap(colorIndices, display);
    const visibleCount = colorIndices.reduce((count, colorIndex) => count + Math.sign(colorIndex), 0);
    const caption = [
      spec.is_time_series ? `${spec.label} at ${Number(clock.times[display.settings.volume].toPrecision(6))} s` : spec.label,
      threshold !== null && getThresholdRule(scale).prefix + threshold,
      qValues && `${spec.q_label} < ${maxQ}`,
      view?.anatomy && `on ${view.anatomy}`,
    ];
    setChildren(legend, createLegend(scale, values, threshold), `${caption.filter(Boolean).join(", ")} · ${visibleCount.toLocaleString()} of ${values.length.toLocaleString()} voxels`);
    setChildren(exportLinks, createMapExportLinks(result, display));
    controls.showDisplay(display);
    voxelDetails.setAtlas(display.catalog.atlas);
    saveSettings(display);
  }

  async function replaceViewer(newDisplay, source) {
    viewerController.abort();
    [viewerController, viewerSource] = [new AbortController(), null];
    const options = { result, display: newDisplay, signal: AbortSignal.any([signal, viewerController.signal]), onSelect: selection.select };
    viewer = await (VIEWERS[newDisplay.viewName] ?? createPanelViewer)(viewport, options);
    viewerSource = source;
    if (selection.voxelIndex !== null) viewer.markVoxel(selection.voxelIndex);
  }

  function saveSettings({ settings: displayedSettings, spec, scale }) {
    const sharedScale = displayedSettings.isShared ? { colormap: scale.colormap, low: scale.low, high: scale.high } : null;
    if (sharedScale) saveSharedScale(spec.quantity, sharedScale);
    writeUrl({ ...Object.fromEntries(URL_SETTINGS.map((name) => [name, displayedSettings[name]])), ...sharedScale });
  }

  selection.subscribe((voxelIndex) => viewer?.markVoxel(voxelIndex));
  clock?.subscribe(() => maps.get(settings.map).is_time_series && getVolumeIndex() !== settings.volume && changeSettings({ volume: getVolumeIndex() }));
  controls.showSettings(settings);
  loadLatestSettings();
  const { mapFieldset, viewButtons, sliceSliders, styleFieldset } = controls;
  return createSection("Map", mapFieldset, viewButtons, alert, viewport, sliceSliders, legend, exportLinks, styleFieldset, voxelDetails.element);
}
