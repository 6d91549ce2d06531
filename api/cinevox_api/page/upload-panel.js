// The panel that displays the upload queue below every view.

import { createAlert, createElement, createLink, createNote, setChildren } from "./dom.js";
import { createActionButton, createRowButton, showError } from "./feedback.js";
import { formatBytes } from "./formatting.js";
import { isPending, removeUpload, retryUpload, uploadEvents, uploads } from "./upload-queue.js";

const RENDER_INTERVAL_MS = 100;
// Failed uploads, and stored ones with notes, are all displayed.
const MAX_ROUTINE_ROW_COUNT = 5;
const STATE_LABELS = { queued: "Queued", sending: "Sending", parsing: "Parsing…" };

const isStored = ({ state }) => state === "stored";
const isFailed = ({ state }) => state === "failed";
const hasNotes = (upload) => isStored(upload) && upload.resource.notes?.length > 0;
const removeUploads = (predicate) => [...uploads].filter(predicate).forEach((upload) => removeUpload(upload));

export const hasUnstoredUploads = () => ![...uploads].every(isStored);
export const clearStoredUploads = () => removeUploads((upload) => isStored(upload) && !hasNotes(upload));
export const clearAllUploads = () => removeUploads(() => true);

function createRowContent(upload, progressBar) {
  const { file, subject, state, resource, error, form } = upload;
  const name = subject ? `${subject}: ${file.name}` : file.name;
  const createLine = (...children) => createElement("div", { class: "row" }, createElement("span", { class: "upload-name" }, name), createElement("span", { class: "muted" }, formatBytes(file.size)), children);
  const createRemoveButton = (text) => createRowButton(text, name, () => removeUpload(upload));
  if (isStored(upload)) {
    const status = createElement("span", { class: "state-succeeded" }, upload.isDuplicate ? "Already stored" : "Stored");
    return [createLine(status, resource.title && createLink(`#/results/${resource.id}`, "Open")), resource.notes?.map(createNote)];
  }
  if (isFailed(upload)) {
    const alert = createAlert();
    showError(alert, error);
    return [createLine(form && createLink(`${form.href}?upload=${upload.id}`, "Edit"), createRowButton("Retry", name, () => retryUpload(upload)), createRemoveButton("Dismiss")), alert];
  }
  // Aborting the request would not stop a server that is parsing the file.
  return createLine(progressBar, createElement("span", { class: "muted" }, STATE_LABELS[state] ?? `${error.message} Retrying…`), state !== "parsing" && createRemoveButton("Cancel"));
}

/** The content is rebuilt only when the state changes, so that progress does not replace a button during a click. */
function createRow(upload) {
  const [element, progressBar] = [createElement("li"), createElement("progress", { "aria-label": "Sent" })];
  let [renderedState, renderedError] = [undefined, undefined];
  return () => {
    progressBar.value = upload.progress;
    if (upload.state !== renderedState || upload.error !== renderedError) setChildren(element, createRowContent(upload, progressBar));
    [renderedState, renderedError] = [upload.state, upload.error];
    return element;
  };
}

export function createUploadPanel() {
  const [summary, list, rowRenderers] = [createElement("summary", { "aria-live": "polite" }), createElement("ul"), new WeakMap()];
  const cancelButton = createActionButton("Cancel all", () => removeUploads((upload) => isPending(upload) && upload.state !== "parsing"), { class: "borderless" });
  const clearButton = createActionButton("Clear finished", () => removeUploads((upload) => !isPending(upload)), { class: "borderless" });
  const details = createElement("details", { open: true }, summary, list, cancelButton, clearButton);
  const panel = createElement("section", { "aria-label": "Uploads", hidden: true }, details);
  let [isRenderScheduled, previousFailureCount] = [false, 0];

  function renderPanel() {
    isRenderScheduled = false;
    const [failed, pending, stored] = [isFailed, isPending, isStored].map((predicate) => [...uploads].filter(predicate));
    const displayedUploads = new Set([...failed, ...pending.slice(0, MAX_ROUTINE_ROW_COUNT), ...stored.slice(-MAX_ROUTINE_ROW_COUNT).reverse(), ...stored.filter(hasNotes)]);
    for (const upload of displayedUploads) if (!rowRenderers.has(upload)) rowRenderers.set(upload, createRow(upload));
    const rows = [...displayedUploads].map((upload) => rowRenderers.get(upload)());
    if (rows.length !== list.children.length || rows.some((row, index) => row !== list.children[index])) setChildren(list, rows);
    const counts = Object.entries({ failed, "in progress": pending, stored }).filter(([, group]) => group.length);
    summary.textContent = `Uploads: ${counts.map(([label, group]) => `${group.length.toLocaleString()} ${label}`).join(", ")}`;
    [panel.hidden, cancelButton.hidden, clearButton.hidden] = [!uploads.size, pending.length < 2, pending.length === uploads.size];
    if (failed.length > previousFailureCount) details.open = true;
    previousFailureCount = failed.length;
  }

  uploadEvents.addEventListener("change", () => {
    if (!isRenderScheduled) setTimeout(renderPanel, RENDER_INTERVAL_MS);
    isRenderScheduled = true;
  });
  addEventListener("beforeunload", (event) => hasUnstoredUploads() && event.preventDefault());
  return panel;
}
