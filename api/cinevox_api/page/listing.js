// A paginated table of one collection, which follows changes.

import * as api from "./api.js";
import { renderOnChange } from "./changes.js";
import { openDeleteDialog, openRenameDialog } from "./dialogs.js";
import { createElement, createRecordTable, setChildren } from "./dom.js";
import { createActionButton, createRowButton } from "./feedback.js";
import { formatBytes, getResourceName } from "./formatting.js";
import { canWrite } from "./session.js";

const PAGE_SIZE = 50;

/**
 * `getCells(resource)` returns a resource's row, and `placeholder` replaces an empty table.
 * `addDetails(resources)` returns the resources with any data that `getCells` requires from other routes.
 */
export async function createListing(path, options) {
  const { columns, getCells, placeholder, signal, query = {}, isListed = (_resource) => true, addDetails = (resources) => resources } = options;
  const canRename = "patch" in ((await api.fetchOpenApi()).paths[`${path}/{id}`] ?? {});
  const element = createElement("div");
  let rowLimit = PAGE_SIZE;

  async function fetchRows() {
    let [resources, cursor] = [[], null];
    do {
      const page = await api.fetchPage(path, query, Math.min(1000, rowLimit + 1), cursor);
      [resources, cursor] = [[...resources, ...page.items.filter(isListed)], page.next];
    } while (cursor && resources.length <= rowLimit);
    return { resources: await addDetails(resources.slice(0, rowLimit)), hasMore: resources.length > rowLimit };
  }

  const createButtons = (resource) => [
    canRename && createRowButton("Rename", getResourceName(resource), () => openRenameDialog(path, resource)),
    createRowButton("Delete", getResourceName(resource), () => openDeleteDialog(path, resource)),
  ];

  function showMoreRows() {
    rowLimit *= 2;
    return refreshRows();
  }

  function renderRows({ resources, hasMore }) {
    const rows = resources.map((resource) => [...getCells(resource), "size_bytes" in resource && formatBytes(resource.size_bytes), canWrite() && !resource.read_only && createButtons(resource)]);
    setChildren(element, rows.length ? createRecordTable([...columns, "Size", ""], rows) : placeholder, hasMore && createElement("p", {}, createActionButton("Show more", showMoreRows)));
  }

  const refreshRows = await renderOnChange(fetchRows, renderRows, signal);
  return element;
}
