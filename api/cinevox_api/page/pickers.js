// Form controls for the fields that take ids of stored resources.

import { fetchCollection, renderOnChange } from "./changes.js";
import { createChecklist } from "./checklist.js";
import { createControl, getHint, getLabel } from "./controls.js";
import { createElement, createField } from "./dom.js";
import { createDropdown } from "./dropdown.js";
import { sortByText } from "./formatting.js";
import { createNetworkPicker, createSpacesPicker } from "./network-pickers.js";
import { createRepeater } from "./repeater.js";
import { SOURCES } from "./sources.js";

const listIds = (rows) => rows.map(({ resource }) => resource.id);
const listSpans = (rows) => rows.map((row) => row.getSpan());
const listIdsBySubject = (rows) => listIds(sortByText(rows, ({ resource }) => resource.summary.subject ?? ""));

/** Sorts each subject's recordings by stimulus, so that the subjects' lists correspond. */
function groupBySubject(rows) {
  const sortedRows = sortByText(rows, ({ resource }) => `${resource.events.map((event) => `${event.video} ${event.start}`)} ${resource.name}`);
  const groups = Object.entries(Object.groupBy(sortedRows, ({ resource }) => resource.subject));
  return Object.fromEntries(groups.map(([subject, subjectRows]) => [subject, listSpans(subjectRows)]));
}

/**
 * Returns the control for a field of the route `path`: a picker if the field takes ids.
 * `query` has initial values by field name, and pickers follow changes until `signal` aborts.
 */
export function createFieldControl(field, { path, query, signal }) {
  const { name, schema, isRequired, label = getLabel(name) } = field;
  const options = { name, label, hint: getHint(schema), isRequired, preset: query.get(name), presets: query.getAll(name), signal };
  if (name === "train" || name === "validation") return createClipPicker(options);
  if (name === "subjects" || name === "test") return createChecklist(SOURCES.recording, { ...options, hasSpans: true }, groupBySubject);
  if (name === "recordings" || name === "pool") return createChecklist(SOURCES.recording, { ...options, hasSpans: true }, listSpans);
  if (name === "a" || name === "b") return createChecklist(SOURCES.evaluation, options, listIdsBySubject);
  if (name === "results") return createChecklist(SOURCES.result, options, listIdsBySubject);
  if (name === "stimuli" || name === "videos") return createChecklist(SOURCES.video, options, listIds);
  if (name === "sets") return createSetsPicker(options);
  if (name === "features") return createSpacesPicker(options);
  if (name === "network") return createNetworkPicker(options);
  if (name === "base") return createDropdown(path === "/align" ? SOURCES.alignment : SOURCES.network, options);
  return Object.hasOwn(SOURCES, name) ? createDropdown(SOURCES[name], options) : createControl(field, options.preset);
}

function createSetsPicker({ name, label, signal }) {
  const createEntry = () => createChecklist(SOURCES.video, { name, label: "Stimuli of the set", isRequired: true, signal }, listIds);
  return createRepeater({ name, label, hint: "Labelled clips or still images, whose predicted amplitudes are contrasted." }, { noun: "set", createEntry });
}

/** Each line has a video's name and its label. In UCF101's lists the directory is the label, and a space and a class index may follow. */
async function createClipPicker({ name, label, signal }) {
  const textArea = createElement("textarea", { rows: 5, required: true, placeholder: "walk_01.mp4, walk\nrun/run_01.mp4" });
  let videosByName;
  await renderOnChange(() => fetchCollection("/videos"), (videos) => (videosByName = Object.groupBy(videos, (video) => video.name)), signal);
  const parseClip = (line) => {
    const [, directory, filename, separator, clipLabel] = line.match(/^(?:.*?([^/\\]+)[/\\])?([^/\\]+?\.\w{2,4})(?:([\s,;]+)(.+))?$/) ?? [];
    const matches = videosByName[filename] ?? [];
    if (matches.length !== 1) throw new Error(`${label}: ${matches.length} uploaded videos match “${line}”; expected 1.`);
    if (!(directory ?? clipLabel)) throw new Error(`${label}: “${line}” has no label.`);
    const isClassIndex = directory && separator === " " && /^\d+$/.test(clipLabel);
    return { video: matches[0].id, label: isClassIndex ? directory : (clipLabel ?? directory) };
  };
  const getValue = () => textArea.value.split("\n").map((line) => line.trim()).filter(Boolean).map(parseClip);
  return { name, element: createField(`${label} clips`, textArea, "An uploaded video, a comma and its label on each line. In a line of UCF101's lists, the directory is the label."), getValue };
}
