// Links that download a figure for publication.

import { createElement } from "./dom.js";
import { formatQuery } from "./state.js";

const FORMATS = { SVG: { format: "svg" }, PDF: { format: "pdf" }, "PNG (300 dpi)": { format: "png", dpi: 300 } };

export function createExportLinks(result, name, parameters = {}) {
  const createExportLink = ([text, format]) =>
    createElement("a", { href: `/results/${result.id}/figures/${encodeURIComponent(name)}?${formatQuery({ ...parameters, ...format })}`, download: true }, text);
  return createElement("p", { class: "row exports" }, "Export:", Object.entries(FORMATS).map(createExportLink));
}

/** The links state every setting of `display`, so that no default can differ from the screen. */
export function createMapExportLinks(result, { settings, source, catalog, viewName, qValues, scale, view }) {
  if (viewName === "rotatable") return createElement("p", { class: "row exports" }, "To export the map, choose another view.");
  const [x, y, z] = view?.position ?? [];
  return createExportLinks(result, source.array, {
    row: source.row,
    view: viewName,
    atlas: catalog.atlas,
    outlines: settings.outlines,
    colormap: scale.colormap,
    ...(scale.categories.length === 0 && { low: scale.low, high: scale.high }),
    threshold: settings.threshold,
    max_q: qValues && settings.max_q,
    x,
    y,
    z,
  });
}
