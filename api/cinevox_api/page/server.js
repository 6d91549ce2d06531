// The Server view: reclaiming storage, and API keys.

import * as api from "./api.js";
import { announceChange, fetchCollection, renderOnChange } from "./changes.js";
import { createControl } from "./controls.js";
import { openDialog } from "./dialogs.js";
import { createElement, createPlaceholder, createRecordTable, createSection, formatTimestamp, setChildren } from "./dom.js";
import { createActionButton, createRowButton } from "./feedback.js";
import { formatBytes, formatCount } from "./formatting.js";
import { createForm } from "./forms.js";
import { canWrite, isAdmin } from "./session.js";

export async function renderServerView({ signal }) {
  const heading = createElement("h1", {}, "Server");
  if (!canWrite()) return [heading, createPlaceholder("This key can only read.")];
  return [heading, createStorageSection(), isAdmin() && (await createKeysSection(signal))];
}

function createStorageSection() {
  const status = createElement("p", { role: "status" });
  const formatItems = ({ items, size_bytes }) => `${formatCount(items.length, "cached result")} (${formatBytes(size_bytes)})`;
  const pruneResults = async () => {
    status.textContent = `Deleted ${formatItems(await api.postJson("/prune", { dry_run: false }))}.`;
    announceChange();
  };
  const previewPrune = async () => {
    const preview = await api.postJson("/prune", { dry_run: true });
    if (preview.items.length) openDialog({ title: `Delete ${formatItems(preview)}?`, submitLabel: "Delete", isDestructive: true, onSubmit: pruneResults });
    else status.textContent = "No cached result is unused.";
  };
  const description = createElement("p", { class: "muted" }, "Cached features and other intermediate results that were not requested directly, and that nothing depends on, can be deleted. They are recomputed when an analysis requires them.");
  return createSection("Storage", description, createActionButton("Find unused results", previewPrune), status);
}

async function createKeysSection(signal) {
  const [listing, newKey] = [createElement("div"), createElement("div", { role: "status" })];
  const onSubmit = async (values) => {
    const { name, key } = await api.postJson("/keys", values);
    setChildren(newKey, createElement("p", { class: "note" }, `Copy the key of ${name} now. It is not displayed again: `, createElement("code", {}, key)));
    form.reset();
    announceChange();
  };
  const controls = (await api.fetchRequestSchema("/keys")).fields.map((field) => createControl(field));
  const form = createForm({ controls, primaryNames: ["name", "role"], submitLabel: "Create a key", onSubmit });
  const confirmRevocation = ({ id, name }) =>
    openDialog({ title: `Revoke the key ${name}?`, submitLabel: "Revoke", isDestructive: true, onSubmit: () => api.sendRequest("DELETE", `/keys/${id}`).then(announceChange) });
  const getCells = (key) => [key.name, key.role, formatTimestamp(key.created_at), key.revoked_at ? "Revoked" : createRowButton("Revoke", key.name, () => confirmRevocation(key))];
  await renderOnChange(() => fetchCollection("/keys"), (keys) => setChildren(listing, createRecordTable(["Name", "Role", "Created", ""], keys.map(getCells))), signal);
  return createSection("API keys", form, newKey, listing);
}
