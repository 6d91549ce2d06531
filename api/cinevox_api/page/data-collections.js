// The tabs of the Data view, by URL segment. Each has a form that posts to `uploadPath` (by default `path`), and a listing of `path`.
// A collection without `primaryNames` has no form fields: it uploads files when they are selected.

import { createElement, createLink, formatTimestamp } from "./dom.js";
import { formatCount, formatExactNumber } from "./formatting.js";
import { formatPrimaryMetric } from "./results.js";
import { addVideoNames } from "./sources.js";

const MAX_LISTED_EVENT_COUNT = 3;

const createFileLink = (href, text) => createElement("a", { href, target: "_blank" }, text);
const createResultLink = ({ id, title }) => createLink(`#/results/${id}`, title);
const createNotes = ({ notes, is_current }) => createElement("small", {}, is_current === false ? "Replaced by a later upload." : notes.join(" "));

/** One line per event, so that the columns of videos and onsets correspond. */
function createEventLines(events, getText) {
  const lines = events.slice(0, MAX_LISTED_EVENT_COUNT).map(getText);
  if (events.length > lines.length) lines.push(`+${events.length - lines.length} more`);
  return lines.length ? lines.map((line) => createElement("div", {}, line)) : "None";
}

// Earlier releases stored a mask's hash without its file name.
const formatMask = ({ mask_name, sources }) => mask_name ?? (sources.mask ? `SHA-256 ${sources.mask.slice(0, 8)}` : "None");

export const COLLECTIONS = {
  videos: {
    title: "Videos, sounds and images",
    path: "/videos",
    batchPath: "/videos/batch",
    noun: "videos, sounds or images",
    description: "Begin with the videos that the subjects watched, or the sound files that they heard. Still images are for predictions. You can choose many files at once.",
    columns: ["Name", "Seconds", "Resolution", "Frame rate (Hz)", "Sound"],
    getCells: (video) => [
      createFileLink(`/videos/${video.id}/content`, video.name),
      video.kind === "image" ? "Still image" : video.duration.toFixed(1),
      video.kind === "sound" ? "Sound only" : `${video.width}×${video.height}`,
      video.kind === "video" ? video.frame_rate.toFixed(2) : "",
      video.has_sound === null ? "Unknown" : video.has_sound ? "Yes" : "No",
    ],
  },
  recordings: {
    title: "Recordings",
    path: "/recordings",
    noun: "a recording",
    description: "Add each fMRI run, with its subject and its video.",
    primaryNames: ["subject", "video", "tr", "onset", "mask"],
    addDetails: addVideoNames,
    columns: ["Name", "Subject", "Video", "Onset (s)", "Mask", "Volumes", "Voxels", "TR (s)"],
    getCells: (run) => [
      [run.name, createNotes(run)], run.subject, createEventLines(run.events, (event) => event.video_name), createEventLines(run.events, (event) => formatExactNumber(event.onset)),
      formatMask(run), run.volumes.toLocaleString(), run.voxels.toLocaleString(), formatExactNumber(run.tr),
    ],
  },
  atlases: {
    title: "Atlases",
    path: "/atlases",
    noun: "an atlas",
    description: "An atlas is optional. It adds tables of regions to your results.",
    primaryNames: [],
    columns: ["Name", "Regions"],
    getCells: (atlas) => [atlas.name, formatCount(atlas.regions.length, "region")],
  },
  stimuli: {
    title: "Stimuli without a file",
    path: "/stimuli",
    noun: "a stimulus",
    description: "If you cannot upload a film, add its name and duration, and then its features.",
    primaryNames: ["name", "duration", "shared_clips"],
    columns: ["Name", "Seconds", "Shared clips"],
    getCells: (stimulus) => [
      stimulus.name, formatExactNumber(stimulus.duration),
      stimulus.shared_clips.map(({ name, onset, duration }) => `${name} (${formatExactNumber(onset)} to ${formatExactNumber(onset + duration)} s)`).join(", "),
    ],
  },
  features: {
    title: "Features",
    path: "/features/uploads",
    uploadPath: "/features/upload",
    noun: "features",
    description: "Your own feature space for one video or stimulus: an array (rows, features), or a table with the columns onset and duration.",
    primaryNames: ["video", "name", "rate"],
    videoLabel: "Video or stimulus",
    columns: ["Feature space", "Stimulus", "File", "Columns", "Rate (Hz)"],
    getCells: (upload) => [
      [upload.network, createNotes(upload)], upload.video_name, upload.filename, createElement("span", { title: upload.columns.slice(0, 50).join(", ") }, upload.column_count.toLocaleString()),
      upload.source_rate ? formatExactNumber(upload.source_rate) : "Annotations",
    ],
  },
  transcripts: {
    title: "Transcripts",
    path: "/transcripts",
    noun: "a transcript",
    description: "For language models: SRT or WebVTT subtitles, or a table with the columns onset, duration and word.",
    primaryNames: ["video"],
    videoLabel: "Video or stimulus",
    columns: ["File", "Stimulus", "Words"],
    getCells: (transcript) => [[createFileLink(`/transcripts/${transcript.id}/words`, transcript.filename), createNotes(transcript)], transcript.video_name, transcript.word_count.toLocaleString()],
  },
  networks: {
    title: "Networks",
    path: "/networks",
    noun: "weights",
    description: "Import a network's weights here, or train a network under Analyse.",
    primaryNames: ["architecture"],
    columns: ["Name", "Layers"],
    getCells: (network) => [createResultLink(network), createElement("small", {}, network.summary.layers.join(", "))],
  },
  models: {
    title: "Import a model",
    path: "/models",
    uploadPath: "/models/import",
    noun: "model files",
    description: "A model that was exported from a Cinevox server, as a .safetensors file.",
    columns: ["Model", "Subject", "Metric", "Created"],
    getCells: (model) => [createResultLink(model), model.subject, formatPrimaryMetric(model), formatTimestamp(model.created_at)],
  },
};
