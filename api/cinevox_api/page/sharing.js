// A model's downloads: its file and its design matrices.

import { postJson } from "./api.js";
import { createElement, createField, createSection } from "./dom.js";
import { createActionButton } from "./feedback.js";
import { openJob } from "./jobs.js";
import { canWrite } from "./session.js";

export function createSharingPanel({ result, signal }) {
  const link = createElement("a", { href: `/models/${result.id}/export`, download: "" }, "Download the model file");
  const description = createElement("textarea", {
    maxlength: 1000,
    rows: 2,
    oninput: () => link.setAttribute("href", `/models/${result.id}/export?${new URLSearchParams({ description: description.value })}`),
  });
  const submitDesign = async () => openJob(await postJson("/designs", { model: result.id }), signal);
  return createSection(
    "Share and check",
    createField("Description for the model card", description, "For example its authors and license."),
    createElement("p", {}, link, ". It has no responses. Another server imports it, and the library loads it."),
    canWrite() && createElement("p", {}, createActionButton("Export the training design", submitDesign)),
  );
}

export function createDesignPanel({ result }) {
  return createElement("p", {}, createElement("a", { href: `/results/${result.id}/design`, download: "" }, "Download all arrays (.npz)"));
}
