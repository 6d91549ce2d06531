// Modal dialogs. A dialog stays open to display the error of its action.

import * as api from "./api.js";
import { announceChange } from "./changes.js";
import { createAlert, createButton, createElement, createField } from "./dom.js";
import { runAction } from "./feedback.js";
import { getResourceName } from "./formatting.js";

export function openDialog({ title, content = null, submitLabel, isDestructive = false, onSubmit }) {
  const [alert, submitButton] = [createAlert(), createElement("button", { class: isDestructive ? "danger" : "primary" }, submitLabel)];
  const onsubmit = (event) => {
    event.preventDefault();
    runAction(submitButton, async () => {
      await onSubmit();
      dialog.close();
    }, alert);
  };
  const buttons = createElement("div", { class: "row" }, submitButton, createButton("Close", () => dialog.close(), { autofocus: isDestructive }));
  const dialog = createElement("dialog", { "aria-label": title, onclose: () => dialog.remove() }, createElement("form", { onsubmit }, createElement("h2", {}, title), content, alert, buttons));
  document.body.appendChild(dialog).showModal();
}

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((dialog) => dialog.close());

/** `path` is that of the resource's collection. */
export function openDeleteDialog(path, resource, onDeleted = () => {}) {
  const onSubmit = async () => {
    await api.sendRequest("DELETE", `${path}/${encodeURIComponent(resource.id)}`);
    announceChange();
    onDeleted();
  };
  openDialog({ title: `Delete ${getResourceName(resource)}?`, content: createElement("p", {}, "This cannot be undone."), submitLabel: "Delete", isDestructive: true, onSubmit });
}

export function openRenameDialog(path, resource, onRenamed = () => {}) {
  const hasDefaultName = "title" in resource;
  const input = createElement("input", { value: getResourceName(resource), required: !hasDefaultName, maxlength: 200 });
  const onSubmit = async () => {
    await api.sendRequest("PATCH", `${path}/${encodeURIComponent(resource.id)}`, { name: input.value.trim() || null });
    announceChange();
    onRenamed();
  };
  const content = createField("New name", input, hasDefaultName && "An empty name restores the default.");
  openDialog({ title: `Rename ${getResourceName(resource)}`, content, submitLabel: "Rename", onSubmit });
  input.select();
}
