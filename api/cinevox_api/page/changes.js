// Notification of changes to stored resources, in all tabs, and the cache of collections that they invalidate.

import * as api from "./api.js";

const THROTTLE_MS = 100;
const [changeEvents, channel, cachedCollections] = [new EventTarget(), new BroadcastChannel("cinevox-changes"), new Map()];
let isDispatchScheduled = false;

export const clearCollectionCache = () => cachedCollections.clear();

/** Returns all resources at `path`. Callers share one request until the next change or navigation. */
export function fetchCollection(path, query = {}) {
  const key = JSON.stringify([path, query]);
  if (!cachedCollections.has(key)) cachedCollections.set(key, api.fetchAllPages(path, query));
  return cachedCollections.get(key);
}

function scheduleDispatch() {
  if (isDispatchScheduled) return;
  isDispatchScheduled = true;
  setTimeout(() => {
    isDispatchScheduled = false;
    clearCollectionCache();
    changeEvents.dispatchEvent(new Event("change"));
  }, THROTTLE_MS);
}

/** Call after creating, renaming or deleting a resource. */
export function announceChange() {
  channel.postMessage(null);
  scheduleDispatch();
}

/**
 * Passes the result of `fetchData()` to `render` now, and after each change that alters it, until `signal` aborts.
 * Returns a function that fetches again. A response is discarded if a later request has started.
 */
export async function renderOnChange(fetchData, render, signal) {
  let [requestCount, renderedJson] = [0, undefined];
  const refreshData = async () => {
    const requestNumber = ++requestCount;
    const data = await fetchData();
    if (requestNumber !== requestCount || JSON.stringify(data) === renderedJson) return;
    renderedJson = JSON.stringify(data);
    render(data);
  };
  await refreshData();
  // After a failed refresh the previous data stays displayed, and the server still validates every id.
  changeEvents.addEventListener("change", () => refreshData().catch(() => {}), { signal });
  return refreshData;
}

channel.onmessage = scheduleDispatch;
addEventListener("focus", scheduleDispatch);
