// The HTTP client. The API key is in localStorage; a cookie authenticates images and downloads.

export const API_KEY_STORAGE_NAME = "cinevox-key";
const TYPED_ARRAYS = { "<f4": Float32Array, "<f8": Float64Array, "<i4": Int32Array, "<i8": BigInt64Array, "|b1": Uint8Array };
let openApi;

/** Dispatches the ErrorEvent `unauthorized` when the server rejects the stored key. */
export const authEvents = new EventTarget();

export const getApiKey = () => localStorage.getItem(API_KEY_STORAGE_NAME);
export const getAuthHeaders = (key = getApiKey()) => ({ Authorization: `Bearer ${key}` });

/** An error with `status` 0, for a request that received no response. */
export const buildConnectionError = () => Object.assign(new Error("The server does not respond. Is it still running?"), { status: 0 });

/** Returns an error with the `status` and the `dependents` of the response to a request that sent `key`. */
export function buildHttpError(status, body, key) {
  let problem = {};
  try {
    problem = JSON.parse(body) ?? {};
  } catch {
    // A proxy's error response is not JSON.
  }
  const message = problem.detail ?? `The server responded with status ${status}.`;
  if (status === 401 && key === getApiKey()) authEvents.dispatchEvent(new ErrorEvent("unauthorized", { message }));
  return Object.assign(new Error(message), { status, dependents: problem.dependents });
}

/** A `body` that is a Blob is sent unchanged, and any other as JSON. */
export async function sendRequest(method, path, body, key = getApiKey()) {
  const headers = { ...getAuthHeaders(key), ...(body && { "Content-Type": "application/json" }) };
  const response = await fetch(path, { method, headers, body: body instanceof Blob ? body : JSON.stringify(body) }).catch(() => Promise.reject(buildConnectionError()));
  if (response.ok) return response;
  throw buildHttpError(response.status, await response.text(), key);
}

export const fetchJson = async (path) => (await sendRequest("GET", path)).json();
export const postJson = async (path, body) => (await sendRequest("POST", path, body)).json();
export const fetchPage = (path, query, limit, cursor) => fetchJson(`${path}?${new URLSearchParams({ ...query, limit, ...(cursor && { cursor }) })}`);

export async function fetchAllPages(path, query = {}, cursor = null) {
  const { items, next } = await fetchPage(path, query, 1000, cursor);
  return next ? [...items, ...(await fetchAllPages(path, query, next))] : items;
}

export function fetchOpenApi() {
  openApi ??= fetchJson("/openapi.json").catch((error) => {
    openApi = undefined;
    throw error;
  });
  return openApi;
}

/** Returns {name, schema, isRequired} for each field of the OpenAPI component `schemaName`. */
export async function fetchSchemaFields(schemaName) {
  const { properties, required = [] } = (await fetchOpenApi()).components.schemas[schemaName];
  return Object.entries(properties).map(([name, schema]) => ({ name, schema, isRequired: required.includes(name) }));
}

/** Returns the description of a POST route, and the fields of its body. */
export async function fetchRequestSchema(path) {
  const { description, requestBody } = (await fetchOpenApi()).paths[path].post;
  return { description, fields: await fetchSchemaFields(Object.values(requestBody.content)[0].schema.$ref.split("/").pop()) };
}

export const buildArrayPath = (result, name, query = {}) => `/results/${result.id}/arrays/${encodeURIComponent(name)}?${new URLSearchParams(query)}`;

/** Returns a 1-D array, or the one `row` or `voxel` of a 2-D array that `query` selects. */
export async function fetchArray(result, name, query) {
  const npy = await (await sendRequest("GET", buildArrayPath(result, name, query))).arrayBuffer();
  const dataOffset = 10 + new DataView(npy).getUint16(8, true);
  const [, dtype] = new TextDecoder().decode(npy.slice(10, dataOffset)).match(/'descr': '(.+?)'/);
  return Float64Array.from(new TYPED_ARRAYS[dtype](npy, dataOffset), Number);
}
