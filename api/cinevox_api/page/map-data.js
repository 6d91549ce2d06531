// Loads everything that one state of the map section displays.

import * as api from "./api.js";
import { formatQuery } from "./state.js";

const DEFAULT_ARRAY_PRIORITY = ["trw", "timescale", "level", "delta_z", "contrast", "mean_amplitude", "isc_after", "x", "mean", "r", "cv_r", "prediction"];
const VOLUME_VIEWS = ["slices", "axial"];

export const getMapKey = ({ array, row }) => (row === null ? array : `${array}/${row}`);

/** Returns the maps of /results/{id}/maps by key. `tail` continues the time series `prediction`. */
export const indexMaps = (items) => new Map(items.filter(({ array }) => array !== "tail").map((spec) => [getMapKey(spec), spec]));

/** A tuning result has no position `x` unless a voxel was localized. */
export function getDefaultMapKey(maps, summary) {
  if (summary.voxels_localized === 0 && maps.has("selection_r")) return "selection_r";
  const specs = [...maps.values()];
  const preferredSpecs = DEFAULT_ARRAY_PRIORITY.flatMap((name) => specs.filter(({ array }) => array === name));
  return getMapKey(preferredSpecs[0] ?? specs[0]);
}

/** Decodes the zlib and base64 encoding of a view's images. */
export async function decodeArray(text, ArrayType) {
  const stream = new Blob([Uint8Array.fromBase64(text)]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new ArrayType(await new Response(stream).arrayBuffer());
}

/** Returns a function that reuses the result of its last successful call if `key` is the same. */
function createLastValueCache() {
  let [lastKey, lastValue] = [undefined, undefined];
  return async (key, loadValue) => {
    if (key !== lastKey) [lastValue, lastKey] = [await loadValue(), key];
    return lastValue;
  };
}

async function fetchView(path) {
  const view = await api.fetchJson(path);
  const decodePanel = async (panel) => ({
    ...panel,
    voxelIndices: await decodeArray(panel.voxel_indices, Int32Array),
    underlay: await decodeArray(panel.underlay, Uint8Array),
    brightness: await decodeArray(panel.brightness, Uint8Array),
  });
  return { ...view, panels: await Promise.all(view.panels.map(decodePanel)) };
}

/** Returns the label of each view: the server's, then those that the page draws itself. */
function listViews({ views, mesh_sizes }) {
  return { ...views, ...(Object.keys(mesh_sizes).length > 0 && { rotatable: "Rotatable" }), scatter: "Plot" };
}

/**
 * Returns `loadDisplay(settings)`. Settings are named as the parameters of /results/{id}/figures/{name},
 * with the addition of `map`, a key of `maps`, and `volume`, the index of a time series.
 */
export function createMapLoader(result, maps) {
  const [cacheCatalog, cacheValues, cacheQValues, cacheScale, cacheView] = Array.from({ length: 5 }, createLastValueCache);
  const basePath = `/results/${result.id}/maps`;
  const fetchJson = (cache, path) => cache(path, () => api.fetchJson(path));
  const fetchValues = (cache, array, row) => cache(`${array}/${row}`, () => api.fetchArray(result, array, row === null ? {} : { row }));

  function getSource(spec, volumeIndex) {
    if (!spec.is_time_series) return { array: spec.array, row: spec.row };
    const [rowCount] = result.arrays[spec.array].shape;
    return volumeIndex < rowCount ? { array: spec.array, row: volumeIndex } : { array: "tail", row: volumeIndex - rowCount };
  }

  return async function loadDisplay(settings) {
    const { colormap, low, high, outlines, x, y, z } = settings;
    const spec = maps.get(settings.map);
    const catalog = await fetchJson(cacheCatalog, `${basePath}?${formatQuery({ atlas: settings.atlas })}`);
    const views = listViews(catalog);
    const viewName = Object.hasOwn(views, settings.view) ? settings.view : Object.keys(views)[0];
    const [source, row] = [getSource(spec, settings.volume), spec.is_time_series ? 0 : spec.row];
    const mapPath = `${basePath}/${encodeURIComponent(spec.array)}`;
    const viewParameters = { view: viewName, atlas: catalog.atlas, outlines, ...(viewName === "slices" && { x, y, z }) };
    const viewPath = `${mapPath}/view?${formatQuery({ ...viewParameters, row })}`;
    // Only the default positions of slices depend on the map.
    const viewKey = VOLUME_VIEWS.includes(viewName) ? viewPath : formatQuery(viewParameters);
    const [values, qValues, scale, view] = await Promise.all([
      fetchValues(cacheValues, source.array, source.row),
      settings.max_q && spec.q_array ? fetchValues(cacheQValues, spec.q_array, result.arrays[spec.q_array].shape.length === 2 ? spec.row : null) : null,
      fetchJson(cacheScale, `${mapPath}/scale?${formatQuery({ row, colormap, low, high })}`),
      viewName in catalog.views ? cacheView(viewKey, () => fetchView(viewPath)) : null,
    ]);
    if (qValues?.every(Number.isNaN)) throw new Error("This map was not tested, so it has no q-values to select voxels by.");
    return { settings, spec, source, catalog, views, viewName, values, qValues, scale, view };
  };
}
