// The list of results.

import * as api from "./api.js";
import { createElement, createField, createLink, createPlaceholder, createSelect, formatTimestamp } from "./dom.js";
import { formatCount, formatIdentifier } from "./formatting.js";
import { createListing } from "./listing.js";
import { canWrite } from "./session.js";

// Listed only if the filter selects them, as are networks that no job trained.
const INTERMEDIATE_KINDS = ["basis", "gates", "features"];
const METRIC_LABELS = { median_r: "median r", median_cv_r: "median cv r", top1: "top-1", isc_after: "ISC", accuracy: "accuracy", voxels_mapped: "voxels mapped" };

export function formatPrimaryMetric({ summary }) {
  const metric = Object.keys(METRIC_LABELS).find((key) => summary[key] != null);
  return metric ? `${METRIC_LABELS[metric]} ${Number(summary[metric].toFixed(3))}` : "";
}

const isMainResult = ({ kind, provenance }) => (kind === "network" ? Boolean(provenance.parameters) : !INTERMEDIATE_KINDS.includes(kind));

/** Returns a link to one report of the selected results, and a function that creates a result's checkbox. */
function createReportSelection() {
  const [link, selectedIds] = [createElement("a", { class: "button", download: true, hidden: true }), new Set()];
  const createCheckbox = ({ id, title }) => {
    const onchange = ({ target }) => {
      if (target.checked) selectedIds.add(id);
      else selectedIds.delete(id);
      const [firstId, ...otherIds] = selectedIds;
      const href = `/results/${firstId}/report?${new URLSearchParams(otherIds.map((otherId) => ["also", otherId]))}`;
      Object.assign(link, { href, hidden: !firstId, textContent: `Download one report of ${formatCount(selectedIds.size, "result")}` });
    };
    return createElement("input", { type: "checkbox", checked: selectedIds.has(id), title: "Include in one report", "aria-label": `Include ${title} in one report`, onchange });
  };
  return { link, createCheckbox };
}

export async function renderResultsView({ query, signal }) {
  const selectedKind = query.get("kind");
  const kinds = (await api.fetchOpenApi()).components.schemas.ResultResponse.properties.kind.examples;
  const onchange = ({ target }) => (location.hash = `#/results?kind=${target.value}`);
  const kindField = createField("Kind", createSelect([["", "All"], ...kinds.map((kind) => [kind, formatIdentifier(kind)])], selectedKind, { onchange }));
  const firstSteps = canWrite() && [createLink("#/data", "Upload a video and a recording"), ", then ", createLink("#/analyse/fit", "fit a model"), "."];
  const report = createReportSelection();
  const listing = await createListing("/results", {
    signal,
    query: selectedKind ? { kind: selectedKind } : {},
    isListed: (result) => selectedKind || isMainResult(result),
    columns: ["Result", "Kind", "Subject", "Metric", "Created"],
    getCells: (result) => [
      createElement("span", { class: "selectable" }, report.createCheckbox(result), createLink(`#/results/${result.id}`, result.title)),
      formatIdentifier(result.kind), result.subject, formatPrimaryMetric(result), formatTimestamp(result.created_at),
    ],
    placeholder: selectedKind ? createPlaceholder("There are no results of this kind.") : createPlaceholder("There are no results yet. ", firstSteps),
  });
  return [createElement("h1", {}, "Results"), createElement("section", {}, createElement("div", { class: "row toolbar" }, kindField, report.link), listing)];
}
