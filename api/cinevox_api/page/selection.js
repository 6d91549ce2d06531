// The selected voxel of the result screen, shared by the map and the panels.

import { createAlert, createElement, setChildren } from "./dom.js";

export function createVoxelSelection() {
  const listeners = [];
  const selection = {
    voxelIndex: null,

    select(voxelIndex) {
      if (voxelIndex === selection.voxelIndex) return;
      selection.voxelIndex = voxelIndex;
      for (const listener of listeners) listener(voxelIndex);
    },

    /** Calls `listener(voxelIndex)` on each change, and immediately if a voxel is selected. */
    subscribe(listener) {
      listeners.push(listener);
      if (selection.voxelIndex !== null) listener(selection.voxelIndex);
    },

    /** Returns an element that displays `await renderContent(voxelIndex)`, or its error. Stale responses are discarded. */
    createView(renderContent, placeholder) {
      const view = createElement("div", { "aria-live": "polite" }, placeholder);
      selection.subscribe(async (voxelIndex) => {
        const content = await Promise.try(renderContent, voxelIndex).catch((error) => createAlert(error.message));
        if (voxelIndex === selection.voxelIndex) setChildren(view, content);
      });
      return view;
    },
  };
  return selection;
}
