// The Data view: the form and the listing of one collection.

import * as api from "./api.js";
import { announceChange } from "./changes.js";
import { COLLECTIONS } from "./data-collections.js";
import { createElement, createLink, createPlaceholder, createSection, createTabs, setChildren } from "./dom.js";
import { captureFormState, createForm, restoreFormState } from "./forms.js";
import { createListing } from "./listing.js";
import { createFieldControl } from "./pickers.js";
import { canWrite } from "./session.js";
import { enqueueUpload, removeUpload, uploads } from "./upload-queue.js";

export async function renderDataView({ id = "videos", query, signal }) {
  if (!Object.hasOwn(COLLECTIONS, id)) throw new Error(`There is no collection “${id}”.`);
  const collection = { ...COLLECTIONS[id], href: `#/data/${id}` };
  const tabs = createTabs("Collections", Object.entries(COLLECTIONS).map(([name, { title }]) => [`#/data/${name}`, title]), collection.href);
  const rejectedUpload = [...uploads].find((upload) => upload.id === Number(query.get("upload")) && upload.state === "failed");
  const selectedId = query.get("id");
  const placeholder = createPlaceholder(selectedId ? "It has been deleted." : "There is nothing here yet.");
  const [form, listing] = await Promise.all([
    canWrite() && !selectedId && createCollectionForm(collection, rejectedUpload, signal),
    createListing(collection.path, { ...collection, placeholder, signal, isListed: (resource) => !selectedId || resource.id === selectedId }),
  ]);
  return [
    createElement("h1", {}, "Data"),
    tabs,
    form && createSection(collection.title, createElement("p", { class: "muted" }, collection.description), form),
    createElement("section", { "aria-label": "Stored" }, listing, selectedId && createElement("p", {}, createLink(collection.href, "Show all"))),
  ];
}

/** `rejectedUpload` fills the form. Its correction replaces it in the queue. */
async function createCollectionForm({ path, uploadPath = path, batchPath, href, noun, primaryNames, videoLabel = "Video" }, rejectedUpload, signal) {
  const fileInput = createElement("input", { type: "file", name: "file", required: true, multiple: !primaryNames, "aria-label": `Choose ${noun}` });
  if (!primaryNames) {
    fileInput.onchange = () => {
      for (const file of fileInput.files) enqueueUpload({ path: uploadPath, batchPath, values: { file } });
      fileInput.value = "";
    };
    return createDropZone(fileInput, noun);
  }

  const { fields } = await api.fetchRequestSchema(uploadPath);
  const hasFile = fields.some(({ name }) => name === "file");
  const context = { path: uploadPath, query: new URLSearchParams(rejectedUpload?.entries.filter(([name]) => name === "video")), signal };
  const createControl = (field) => createFieldControl(field.name === "video" ? { ...field, label: videoLabel } : field, context);
  const controls = await Promise.all(fields.filter(({ name }) => name !== "file").map(createControl));

  async function onSubmit(values) {
    if (hasFile) enqueueUpload({ path: uploadPath, values: { file: fileInput.files[0], ...values }, form: { href, state: captureFormState(form) } });
    else await api.postJson(uploadPath, values).then(announceChange);
    if (rejectedUpload) removeUpload(rejectedUpload, true);
    // No value carries over, since a previous video or mask would be accepted for the next subject.
    form.reset();
  }

  const form = createForm({ header: hasFile && createDropZone(fileInput, noun), controls, primaryNames, submitLabel: `${hasFile ? "Upload" : "Add"} ${noun}`, onSubmit });
  if (rejectedUpload) restoreFormState(form, rejectedUpload.form.state);
  return form;
}

function createDropZone(fileInput, noun) {
  const onDragEvent = (event) => {
    event.preventDefault();
    zone.classList.toggle("drag-over", event.type === "dragover");
  };
  const ondrop = (event) => {
    onDragEvent(event);
    if (event.dataTransfer.files.length > 1 && !fileInput.multiple) return setChildren(prompt, "Drop one file at a time, or");
    fileInput.files = event.dataTransfer.files;
    fileInput.dispatchEvent(new Event("change"));
  };
  const prompt = createElement("span", {}, `Drop ${noun} here, or`);
  const zone = createElement("div", { class: "drop-zone", ondragover: onDragEvent, ondragleave: onDragEvent, ondrop }, prompt, fileInput);
  return zone;
}
