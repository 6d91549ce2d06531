// The collections that pickers offer. A source is {noun, fetchOptions(), createEmptyHint()}, and an option is {id, text, resource}.

import { fetchCollection } from "./changes.js";
import { createLink, formatTimestamp } from "./dom.js";
import { formatCount, getResourceName, sortByText } from "./formatting.js";

export const fetchStimuli = async () => (await Promise.all(["/videos", "/stimuli"].map((path) => fetchCollection(path)))).flat();

/** Returns the recordings, with `video_name` in each event. */
export async function addVideoNames(recordings) {
  const names = new Map((await fetchStimuli()).map(({ id, name }) => [id, name]));
  return recordings.map((recording) => ({ ...recording, events: recording.events.map((event) => ({ ...event, video_name: names.get(event.video) ?? event.video })) }));
}

/** Resources whose text is equal are distinguished by their creation time and id. */
export function buildOptions(resources, getText) {
  const groups = Map.groupBy(resources, getText);
  const getSuffix = (resource) => (groups.get(getText(resource)).length > 1 ? ` · ${formatTimestamp(resource.created_at)} · ${resource.id.slice(-6)}` : "");
  return resources.map((resource) => ({ id: resource.id, text: getText(resource) + getSuffix(resource), resource }));
}

function formatRecording({ subject, name, volumes, events }) {
  const videoNames = [...new Set(events.map((event) => event.video_name))];
  return `${subject}: ${name} (${videoNames.length === 1 ? videoNames[0] : formatCount(videoNames.length, "video")}, ${volumes} volumes)`;
}

const defineSource = (noun, href, linkText, fetchResources, getText) => ({
  noun,
  fetchOptions: async () => sortByText(buildOptions(await fetchResources(), getText), ({ text }) => text),
  createEmptyHint: () => [`There is no ${noun} yet. `, createLink(href, linkText), "."],
});
const defineUploadSource = (noun, tab, fetchResources, getText = getResourceName) => defineSource(noun, `#/data/${tab}`, "Upload one", fetchResources, getText);

function defineResultSource(noun, analysis, kinds = [noun]) {
  const fetchResults = async () => (await Promise.all(kinds.map((kind) => fetchCollection("/results", { kind })))).flat();
  // A user's name need not contain the subject.
  const formatResult = ({ title, subject }) => (subject && !title.includes(subject) ? `${title} (${subject})` : title);
  return defineSource(noun, `#/analyse/${analysis}`, "Create one", fetchResults, formatResult);
}

export const SOURCES = {
  video: defineUploadSource("video", "videos", fetchStimuli),
  recording: defineUploadSource("recording", "recordings", async () => addVideoNames(await fetchCollection("/recordings")), formatRecording),
  atlas: defineUploadSource("atlas", "atlases", () => fetchCollection("/atlases")),
  network: defineUploadSource("network", "networks", () => fetchCollection("/networks")),
  model: defineResultSource("model", "fit"),
  alignment: defineResultSource("alignment", "align"),
  evaluation: defineResultSource("evaluation", "evaluate", ["evaluation", "cross_validation"]),
  comparison: defineResultSource("comparison", "compare"),
  result: defineResultSource("map", "evaluate", ["evaluation", "cross_validation", "maps", "model", "comparison", "experiment", "tuning"]),
};
