// The header of a result: its title, the models behind it, and the actions on it.

import { openDeleteDialog, openRenameDialog } from "./dialogs.js";
import { createElement, createLink } from "./dom.js";
import { createActionButton } from "./feedback.js";
import { canWrite } from "./session.js";

const EVALUATION_STEPS = [["Map", "maps?evaluation="], ["Compare", "compare?a="], ["Summarise across subjects", "group?results="]];
// By result kind: the label of each link, and the URL of the form that takes the result's id.
const NEXT_STEPS = {
  network: [["Fit a model", "fit?network="]],
  alignment: [["Fit a common model", "fit?alignment="], ["Add a subject", "align?base="]],
  model: [["Predict", "predict?model="], ["Evaluate", "evaluate?model="], ["Decode", "decode?model="], ["Tuning", "tuning?model="]],
  evaluation: EVALUATION_STEPS,
  cross_validation: [...EVALUATION_STEPS, ["Decode", "decode?evaluation="]],
};

function listNextSteps({ kind, arrays }) {
  const mapName = kind === "maps" && ["trw", "level", "timescale"].find((name) => name in arrays);
  return mapName ? [["Summarise across subjects", `group?array=${mapName}&results=`]] : (NEXT_STEPS[kind] ?? []);
}

function createModelLinks(result) {
  const models = (result.models ?? []).filter(({ id }) => id !== result.id);
  const createGroup = ([side, group]) =>
    createElement("p", { class: "muted models" }, side ? `Side ${side}: ` : "From: ", group.map(({ id, title }, index) => [index > 0 && "; ", createLink(`#/results/${id}`, title)]));
  return Object.entries(Object.groupBy(models, ({ side }) => side ?? "")).map(createGroup);
}

export function createResultHeader(result) {
  const isDisplayed = () => location.hash.startsWith(`#/results/${result.id}`);
  const reloadView = () => isDisplayed() && dispatchEvent(new HashChangeEvent("hashchange"));
  const leaveView = () => isDisplayed() && location.replace("#/results");
  const nextSteps = listNextSteps(result).map(([label, formUrl]) => createElement("a", { class: "button", href: `#/analyse/${formUrl}${encodeURIComponent(result.id)}` }, label));
  const editButtons = [
    createActionButton("Rename", () => openRenameDialog("/results", result, reloadView)),
    createActionButton("Delete", () => openDeleteDialog("/results", result, leaveView)),
  ];
  const reportLink = createElement("a", { class: "button", href: `/results/${result.id}/report`, download: true }, "Download the report");
  return [
    createElement("h1", {}, result.title),
    createModelLinks(result),
    result.conclusion && createElement("p", { class: "conclusion" }, result.conclusion.text),
    createElement("div", { class: "row" }, canWrite() && nextSteps, reportLink, canWrite() && !result.read_only && editButtons),
  ];
}
