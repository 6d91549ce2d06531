// The settings of the result screen that outlive it: in the URL, and color scales in localStorage.

const SCALE_STORAGE_PREFIX = "cinevox-scale:";
// Browsers limit the rate of history updates.
const URL_UPDATE_DELAY_MS = 100;

/** Returns `parameters` as a query string, without those that are null, undefined or empty. */
export const formatQuery = (parameters) => String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => (value ?? "") !== "")));

/** Returns a function that merges parameters into the query of the current URL fragment. */
export function createUrlWriter(query, signal) {
  const [path] = location.hash.split("?");
  const parameters = Object.fromEntries(query);
  let isScheduled = false;

  function writeUrl() {
    isScheduled = false;
    if (!signal.aborted && location.hash.split("?")[0] === path) history.replaceState(null, "", [path, formatQuery(parameters)].filter(Boolean).join("?"));
  }

  return (changes) => {
    Object.assign(parameters, changes);
    if (!isScheduled) setTimeout(writeUrl, URL_UPDATE_DELAY_MS);
    isScheduled = true;
  };
}

/** Returns the {colormap, low, high} that all maps of `quantity` share, or null. */
export const loadSharedScale = (quantity) => JSON.parse(localStorage.getItem(SCALE_STORAGE_PREFIX + quantity));
export const saveSharedScale = (quantity, scale) => localStorage.setItem(SCALE_STORAGE_PREFIX + quantity, JSON.stringify(scale));
export const deleteSharedScale = (quantity) => localStorage.removeItem(SCALE_STORAGE_PREFIX + quantity);
