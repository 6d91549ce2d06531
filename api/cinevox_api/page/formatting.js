// Text for sizes, exact values and identifiers.

const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];

export function formatBytes(byteCount) {
  const roundedCount = Number(byteCount.toPrecision(3));
  const exponent = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log10(Math.max(1, roundedCount)) / 3));
  return `${roundedCount / 1000 ** exponent}\u00a0${BYTE_UNITS[exponent]}`;
}

/** Keeps all 7 significant digits of a float32 header value. */
export const formatExactNumber = (value) => String(Number(value.toPrecision(7)));

export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const formatIdentifier = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const getResourceName = (resource) => resource.title ?? resource.filename ?? resource.name;

const collator = new Intl.Collator(undefined, { numeric: true });
export const sortByText = (array, getText) => array.toSorted((a, b) => collator.compare(getText(a), getText(b)));
