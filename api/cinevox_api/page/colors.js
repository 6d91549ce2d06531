// Applies a color scale of /results/{id}/maps/{name}/scale. Color index 0 is a hidden voxel; indices 1 to 255 select from its palette.

import { createElement } from "./dom.js";

export const HIDDEN_COLOR = [221, 221, 221];
const THRESHOLD_RULES = {
  min: { hint: "The minimum value shown.", prefix: "value ≥ ", isVisible: (value, threshold) => value >= threshold },
  min_absolute: { hint: "The minimum absolute value shown.", prefix: "|value| ≥ ", isVisible: (value, threshold) => Math.abs(value) >= threshold },
  max: { hint: "The maximum value shown.", prefix: "value ≤ ", isVisible: (value, threshold) => value <= threshold },
};

export const getThresholdRule = (scale) => THRESHOLD_RULES[scale.threshold_rule];

/** Returns the function that maps a value to the axis on which `scale` is linear, and its inverse. */
export const getScaleTransforms = (scale) => (scale.is_logarithmic ? [Math.log10, (value) => 10 ** value] : [Number, Number]);

/** `threshold` is a number, or null for none. */
export function computeColorIndices(values, scale, threshold) {
  const [transform] = getScaleTransforms(scale);
  const [low, high, colorCount] = [transform(scale.low), transform(scale.high), scale.palette.length];
  const { isVisible } = getThresholdRule(scale);
  const colorIndices = new Uint8Array(values.length);
  values.forEach((value, index) => {
    if (!Number.isFinite(value) || (threshold !== null && !isVisible(value, threshold))) return;
    colorIndices[index] = 1 + Math.min(colorCount - 1, Math.max(0, Math.floor(colorCount * ((transform(value) - low) / (high - low)))));
  });
  return colorIndices;
}

export const createLegend = (scale, values, threshold) => (scale.categories.length > 0 ? createCategoryLegend(scale) : createColorBar(scale, values, threshold));

function createCategoryLegend(scale) {
  const colorIndices = computeColorIndices(scale.categories.map((_, index) => index + 1), scale, null);
  const entries = scale.categories.map((name, index) => {
    const swatch = createElement("span", { class: "swatch" });
    swatch.style.background = `rgb(${scale.palette[colorIndices[index] - 1]})`;
    return createElement("li", {}, swatch, name);
  });
  return createElement("ul", { class: "categories" }, entries);
}

/** The values that `threshold` hides are gray. A limit that values exceed has ≤ or ≥. */
function createColorBar(scale, values, threshold) {
  const [transform, invert] = getScaleTransforms(scale);
  const [low, high] = [scale.low, scale.high].map((limit) => transform(limit));
  const binCenters = scale.palette.map((_, index) => invert(low + ((index + 0.5) / scale.palette.length) * (high - low)));
  const colors = Array.from(computeColorIndices(binCenters, scale, threshold), (colorIndex) => `rgb(${scale.palette[colorIndex - 1] ?? HIDDEN_COLOR})`);
  const gradient = createElement("div", { class: "gradient" });
  gradient.style.background = `linear-gradient(to right, ${colors})`;
  const prefixes = [values.some((value) => value < scale.low) ? "≤ " : "", "", values.some((value) => value > scale.high) ? "≥ " : ""];
  const ticks = scale.ticks.map((tick, index) => createElement("span", {}, `${prefixes[index]}${Number(tick.toPrecision(4))}`.replace("-", "−")));
  return [gradient, createElement("div", { class: "ticks" }, ticks)];
}
