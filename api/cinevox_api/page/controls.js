// Form controls generated from the OpenAPI request schemas, so that fields, defaults and limits are
// declared once. A control is {name, element, getValue()}; an undefined value is not sent.

import { createElement, createField, createSelect } from "./dom.js";
import { formatIdentifier } from "./formatting.js";

const FIELD_LABELS = {
  tr: "TR (s)", rate: "Rate (Hz)", offset: "Offset (s)", duration: "Duration (s)", onset: "Onset (s)", hrf_peak: "HRF peak (s)", horizon: "Horizon (s)", delays: "Delays (s)",
  q: "q below", min_r: "r above", a: "Evaluations a", b: "Evaluations b", right: "Right hemisphere", pool: "Pool with other subjects",
};
// By the OpenAPI component of an array's items: the placeholder, and the parser of one item.
const ITEM_FORMATS = {
  SharedClipFields: ["Name, onset, duration; …", parseSharedClip],
  ContrastRequest: ["faces, bodies > houses; …", parseContrast],
};

export const getLabel = (name) => FIELD_LABELS[name] ?? formatIdentifier(name);
export const getHint = (schema) => (schema.description ?? schema.anyOf?.[0].description)?.replaceAll(/`(.+?)`/g, "“$1”");
const splitAtCommas = (text) => text.trim().split(/\s*,\s*/);
const splitAtSemicolons = (text) => text.split(";").filter((part) => part.trim());

/** The value is undefined while it equals the schema's default. A parse error makes the input invalid. */
export function createControl({ name, schema, isRequired }, preset) {
  const [input, parse] = createInput(schema.anyOf?.[0] ?? schema, preset ?? schema.default, isRequired);
  const getValue = () => {
    const value = input.value.trim() ? parse(input.value.trim()) : undefined;
    return value === schema.default ? undefined : value;
  };
  const oninput = () => {
    try {
      input.setCustomValidity(isRequired && input.value && !input.value.trim() ? "Expected more than whitespace." : "");
      getValue();
    } catch (error) {
      input.setCustomValidity(error.message);
    }
  };
  Object.assign(input, { name, required: isRequired, oninput });
  return { name, element: createField(getLabel(name), input, getHint(schema)), getValue };
}

/** Returns the input element, and a function that parses its non-empty text. */
function createInput(schema, initialValue, isRequired) {
  const createDropdown = (options) => createSelect([...(!isRequired && initialValue == null ? [["", "Default"]] : []), ...options], initialValue);
  const createTextBox = (attributes) => createElement("input", { value: initialValue, ...attributes });
  if (schema.contentMediaType || schema.format === "binary") {
    const input = createElement("input", { type: "file" });
    return [input, () => input.files[0]];
  }
  const choices = schema.enum ?? (schema.type === "string" && schema.examples);
  if (choices) return [createDropdown(choices.map((choice) => [choice, choice])), String];
  if (schema.type === "boolean") return [createDropdown([[true, "Yes"], [false, "No"]]), JSON.parse];
  if (schema.type === "integer" || schema.type === "number") {
    return [createTextBox({ type: "number", step: schema.type === "integer" ? 1 : "any", min: schema.minimum, max: schema.maximum }), Number];
  }
  const [placeholder, parseItem] = ITEM_FORMATS[schema.items?.$ref?.split("/").pop()] ?? [];
  if (parseItem) return [createTextBox({ placeholder }), (text) => splitAtSemicolons(text).map(parseItem)];
  if (schema.type === "array") return [createTextBox({ placeholder: "Separated by commas" }), splitAtCommas];
  const valueSchema = Object.values(schema.patternProperties ?? {})[0] ?? schema.additionalProperties;
  if (valueSchema?.type === "array") return [createTextBox({ placeholder: "early: V1, V2; motion: MT" }), (text) => Object.fromEntries(splitAtSemicolons(text).map(parseNamedList))];
  if (schema.type === "object") return [createTextBox({ placeholder: "A JSON object" }), JSON.parse];
  return [createTextBox({}), String];
}

function parseSharedClip(text) {
  const [name, onset, duration, start, ...excessCells] = splitAtCommas(text);
  if (!duration || excessCells.length) throw new Error("Expected “name, onset, duration” for each clip, separated by semicolons.");
  return { name, onset, duration, start };
}

function parseContrast(text) {
  const sides = text.split(">");
  if (sides.length !== 2) throw new Error("Expected “sets > sets” for each contrast, separated by semicolons.");
  return { a: splitAtCommas(sides[0]), b: splitAtCommas(sides[1]) };
}

function parseNamedList(text) {
  const [, name, list] = text.match(/^(.+?):(.+)$/) ?? [];
  if (!list) throw new Error("Expected “name: item, item” for each list, separated by semicolons.");
  return [name.trim(), splitAtCommas(list)];
}

export const getControlValues = (controls) =>
  Object.fromEntries(controls.filter(({ element }) => !element.hidden).map(({ name, getValue }) => [name, getValue()]).filter(([, value]) => value !== undefined));
