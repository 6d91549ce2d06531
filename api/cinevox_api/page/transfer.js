// Sends one upload form. Its large files go first by the tus protocol, which resumes at the server's offset.

import * as api from "./api.js";

const CHUNK_BYTES = 8 * 2 ** 20;
const RESUMABLE_FIELDS = ["file", "mask", "right"];
const UPLOAD_ID_MEDIA_TYPE = "application/vnd.cinevox.upload-id";
// Keyed by object identity. tus-js-client's fingerprint (name, size and modification time) can be equal for two subjects' runs.
const uploadUrls = new WeakMap();

const isResumable = ([name, value]) => RESUMABLE_FIELDS.includes(name) && value.size > CHUNK_BYTES;
export const countBytes = (entries) => entries.reduce((sum, [, value]) => sum + (value.size ?? 0), 0);

function convertTusError(error, file, key) {
  const status = error.originalResponse?.getStatus();
  if (!status) return api.buildConnectionError();
  if (status === 404 || status === 410) uploadUrls.delete(file);
  // After an expired upload, an offset conflict or a lock, the next attempt can succeed.
  const isTransient = [409, 410, 423].includes(status) || (status === 404 && error.originalRequest.getMethod() !== "POST");
  return Object.assign(api.buildHttpError(status, error.originalResponse.getBody(), key), { isTransient });
}

function sendByTus(file, { signal, onProgress, onChunkComplete }) {
  const [{ promise, resolve, reject }, key, uploadUrl] = [Promise.withResolvers(), api.getApiKey(), uploadUrls.get(file)];
  const upload = new tus.Upload(file, {
    // With both options, any failed HEAD request would restart the upload at offset 0.
    ...(uploadUrl ? { uploadUrl } : { endpoint: `${location.origin}/uploads` }),
    headers: api.getAuthHeaders(key),
    metadata: { filename: file.name },
    chunkSize: CHUNK_BYTES,
    retryDelays: null,
    storeFingerprintForResuming: false,
    onUploadUrlAvailable: () => uploadUrls.set(file, upload.url),
    onProgress,
    onChunkComplete,
    onSuccess: () => resolve(upload.url.split("/").pop()),
    onError: (error) => reject(convertTusError(error, file, key)),
  });
  signal.addEventListener("abort", () => upload.abort().finally(() => reject(signal.reason)));
  upload.start();
  return promise;
}

/** Uses XMLHttpRequest, because `fetch` does not report upload progress. */
function postForm(path, formData, { signal, onProgress, onSent }) {
  const [{ promise, resolve, reject }, key, request] = [Promise.withResolvers(), api.getApiKey(), new XMLHttpRequest()];
  request.open("POST", path);
  request.setRequestHeader("Authorization", api.getAuthHeaders(key).Authorization);
  request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
  request.upload.onload = onSent;
  request.onerror = () => reject(api.buildConnectionError());
  request.onabort = () => reject(signal.reason);
  request.onload = () => (request.status < 300 ? resolve(request) : reject(api.buildHttpError(request.status, request.responseText, key)));
  signal.addEventListener("abort", () => request.abort());
  request.send(formData);
  return promise.then(() => ({ resource: JSON.parse(request.responseText), isNew: request.status === 201 }));
}

/** Posts the [name, value] pairs `entries` to `path`, and returns {resource, isNew}. `onProgress` receives a fraction. */
export async function sendUploadForm(path, entries, { signal, onProgress, onChunkComplete, onSent }) {
  const [formData, totalBytes] = [new FormData(), Math.max(1, countBytes(entries))];
  let sentBytes = 0;
  for (const [name, value] of entries) {
    signal.throwIfAborted();
    // A browser reports an unreadable file as a network error, which would be retried.
    if (value instanceof File) await value.slice(0, 1).arrayBuffer().catch(() => Promise.reject(new Error(`${value.name} is a directory, or has been moved or changed. Choose it again.`)));
    if (isResumable([name, value])) {
      const uploadId = await sendByTus(value, { signal, onChunkComplete, onProgress: (byteCount) => onProgress((sentBytes + byteCount) / totalBytes) });
      formData.append(name, new File([uploadId], value.name, { type: UPLOAD_ID_MEDIA_TYPE }));
      sentBytes += value.size;
    } else formData.append(name, value);
  }
  signal.throwIfAborted();
  return postForm(path, formData, { signal, onSent, onProgress: (fraction) => onProgress(fraction + ((1 - fraction) * sentBytes) / totalBytes) });
}

/** Deletes the server's partial or complete copies of the files in `entries`. Those that remain expire. */
export function deleteResumableUploads(entries) {
  for (const [, file] of entries.filter(([, value]) => uploadUrls.has(value))) {
    tus.Upload.terminate(uploadUrls.get(file), { headers: api.getAuthHeaders(), retryDelays: null }).catch(() => {});
    uploadUrls.delete(file);
  }
}
