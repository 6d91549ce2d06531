// The registry of result panels: sections that a module adds below the map of one kind of result.

import { createAlignmentPanel } from "./alignment.js";
import { createAlert } from "./dom.js";
import { createDesignPanel, createSharingPanel } from "./sharing.js";
import { createStimuliPanel } from "./stimuli.js";
import { createTuningPanel } from "./tuning.js";

/**
 * Panel factories by result kind. A factory receives {result, description, selection, signal} and returns
 * elements, null, or a promise of either. `selection` is the result screen's `createVoxelSelection`.
 */
const PANELS = {
  alignment: [createAlignmentPanel],
  design: [createDesignPanel],
  experiment: [createStimuliPanel],
  model: [createSharingPanel],
  prediction: [],
  tuning: [createTuningPanel],
};

/** A factory that throws is replaced by an alert, so that the rest of the result is still displayed. */
export function createPanels(context) {
  const createPanel = (createContent) => Promise.try(createContent, context).catch((error) => createAlert(error.message));
  return Promise.all((PANELS[context.result.kind] ?? []).map(createPanel));
}
