// Runs the user's actions and reports their errors.

import { createAlert, createButton, createElement, createLink, setChildren } from "./dom.js";

const DEPENDENT_ROUTES = { job: "#/jobs/", recording: "#/data/recordings?id=", feature_upload: "#/data/features?id=", transcript: "#/data/transcripts?id=" };

const formatFieldNames = (message) => message.split(/`(.+?)`/).map((part, index) => (index % 2 ? createElement("code", {}, part) : part));

/** Displays `error` in `alert`. A message that lists dependents is replaced by links to them. */
export function showError(alert, { message, dependents }, prefix = "") {
  const createDependentLink = ({ id, kind, title }) => createLink(`${DEPENDENT_ROUTES[kind] ?? "#/results/"}${id}`, title);
  if (!dependents?.length) setChildren(alert, prefix, formatFieldNames(message));
  else setChildren(alert, prefix, "These depend on it. Delete or cancel them first:", createElement("span", { class: "dependents" }, dependents.map(createDependentLink)));
}

/** Displays an error above the current view until it is dismissed. */
function showNotice(actionLabel, error) {
  const alert = createAlert();
  const notice = createElement("div", { class: "notice" }, alert, createButton("Dismiss", () => notice.remove()));
  showError(alert, error, `“${actionLabel}” failed. `);
  document.getElementById("notices").append(notice);
  notice.scrollIntoView({ block: "nearest" });
}

/**
 * Runs `action` unless the previous action of `button` is pending. An error is displayed in `alert`,
 * or above the current view if there is no `alert` or the user has left its view.
 */
export async function runAction(button, action, alert) {
  if (button.ariaDisabled) return;
  // Unlike `disabled`, this keeps the keyboard focus.
  button.ariaDisabled = "true";
  alert?.replaceChildren();
  try {
    await action();
  } catch (error) {
    if (alert?.isConnected) showError(alert, error);
    else if (error.status !== 401) showNotice(button.ariaLabel ?? button.textContent, error);
  } finally {
    button.ariaDisabled = null;
  }
}

/** The button ignores the second click of a double click, and clicks while `action` is pending. */
export function createActionButton(text, action, attributes) {
  const button = createButton(text, (event) => event.detail < 2 && runAction(button, action), attributes);
  return button;
}

/** A borderless action button in the table row of the resource `name`. */
export const createRowButton = (text, name, action) => createActionButton(text, action, { class: "borderless", "aria-label": `${text} ${name}` });
