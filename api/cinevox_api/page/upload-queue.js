// The upload queue, which is independent of the displayed view. Uploads run in order, since a later one can refer to an earlier one.
// An upload's `state` is queued, sending, waiting (to reconnect), parsing, stored or failed.

import { announceChange } from "./changes.js";
import { countBytes, deleteResumableUploads, sendUploadForm } from "./transfer.js";

const RETRY_DELAYS_SECONDS = [1, 2, 4, 8, 15, 30, 60, 60, 60, 60];
const TRANSIENT_STATUSES = [0, 502, 503, 504];
const MAX_BATCH_FILE_COUNT = 200;
const MAX_BATCH_BYTES = 8 * 2 ** 20;
let [uploadCount, activeBatch, isProcessing] = [0, null, false];

/** In the order of submission. `uploadEvents` dispatches `change` whenever an element changes. */
export const uploads = new Set();
export const uploadEvents = new EventTarget();
export const isPending = ({ state }) => state !== "stored" && state !== "failed";

function updateUploads(batch, changes) {
  for (const upload of batch) Object.assign(upload, changes);
  uploadEvents.dispatchEvent(new Event("change"));
}

/**
 * `values` are the fields of the route `path`. `batchPath` is a route that accepts many small files.
 * `form` is {href, state}: the view and the inputs with which the user can correct a rejected upload.
 */
export function enqueueUpload({ path, values, batchPath = null, form = null }) {
  const upload = { id: ++uploadCount, path, batchPath, form, file: values.file, subject: values.subject, entries: Object.entries(values), maxBatchSize: MAX_BATCH_FILE_COUNT };
  uploads.add(upload);
  retryUpload(upload);
}

export function retryUpload(upload) {
  updateUploads([upload], { state: "queued", progress: 0, error: null });
  // A microtask, so that files which are selected together can form a batch.
  queueMicrotask(processQueue);
}

/** Cancels `upload` if it is pending. Unless `shouldKeepFiles`, this deletes its resumable uploads. */
export function removeUpload(upload, shouldKeepFiles = false) {
  uploads.delete(upload);
  if (activeBatch?.members.includes(upload)) activeBatch.controller.abort();
  if (!shouldKeepFiles) deleteResumableUploads(upload.entries);
  updateUploads([], {});
}

/** Marks the pending uploads as failed, so that they can be retried in a later session. */
export function interruptUploads() {
  updateUploads([...uploads].filter(isPending), { state: "failed", error: new Error("Interrupted by sign-out.") });
  activeBatch?.controller.abort();
}

function selectNextBatch() {
  const [first, ...others] = [...uploads].filter(({ state }) => state === "queued");
  if (!first) return null;
  const batch = [first];
  let byteCount = countBytes(first.entries);
  for (const upload of others) {
    byteCount += upload.file.size;
    if (!first.batchPath || upload.batchPath !== first.batchPath || byteCount > MAX_BATCH_BYTES || batch.length >= first.maxBatchSize) break;
    batch.push(upload);
  }
  return batch;
}

async function processQueue() {
  if (isProcessing) return;
  isProcessing = true;
  for (let batch = selectNextBatch(); batch; batch = selectNextBatch()) {
    activeBatch = { members: batch, controller: new AbortController() };
    await runBatch(batch, activeBatch.controller.signal);
    announceChange();
  }
  [activeBatch, isProcessing] = [null, false];
}

async function runBatch(batch, signal) {
  try {
    const { resource, isNew } = await sendWithRetries(batch, signal);
    batch.forEach((upload, index) => updateUploads([upload], { state: "stored", resource: resource.items?.[index] ?? resource, isDuplicate: batch.length === 1 && !isNew }));
    deleteResumableUploads(batch[0].entries);
  } catch (error) {
    if (signal.aborted) updateUploads(batch.filter(isPending), { state: "queued" });
    // Bisection isolates the files that the server rejects.
    else if (batch.length > 1 && !isTransientError(error)) updateUploads(batch, { state: "queued", maxBatchSize: Math.ceil(batch.length / 2) });
    else updateUploads(batch, { state: "failed", error });
  }
}

const isTransientError = (error) => error.isTransient || TRANSIENT_STATUSES.includes(error.status);

/** Repeating a form is safe, because the server deduplicates uploads by content. */
async function sendWithRetries(batch, signal) {
  const [path, entries] = batch.length > 1 ? [batch[0].batchPath, batch.map(({ file }) => ["files", file])] : [batch[0].path, batch[0].entries];
  let failureCount = 0;
  const onProgress = (progress) => updateUploads(batch, { progress });
  const onSent = () => signal.aborted || updateUploads(batch, { state: "parsing" });
  while (true) {
    updateUploads(batch, { state: "sending" });
    try {
      return await sendUploadForm(path, entries, { signal, onProgress, onSent, onChunkComplete: () => (failureCount = 0) });
    } catch (error) {
      if (signal.aborted || !isTransientError(error) || failureCount === RETRY_DELAYS_SECONDS.length) throw error;
      updateUploads(batch, { state: "waiting", error });
      const delaySignal = AbortSignal.any([signal, AbortSignal.timeout(1000 * RETRY_DELAYS_SECONDS[failureCount++])]);
      await new Promise((resolve) => (delaySignal.onabort = resolve));
      signal.throwIfAborted();
    }
  }
}
