// The panel of an alignment: each subject's held-out intersubject correlation in the selected voxel.

import * as api from "./api.js";
import { createElement, createPlaceholder, createSection, createTable, formatNumber } from "./dom.js";

const ARRAY_NAMES = ["subject_isc_before", "subject_isc_after"];

/** Returns null if the subjects have no common grid, or if the alignment has no arrays. */
export function createAlignmentPanel({ result, selection }) {
  if (!result.arrays.subject_isc_after) return null;
  const renderVoxel = async (voxel) => {
    const [before, after] = await Promise.all(ARRAY_NAMES.map((name) => api.fetchArray(result, name, { voxel })));
    const rows = result.arrays.subject_isc_after.rows.map((subject, index) => [subject, ...[before[index], after[index], after[index] - before[index]].map(formatNumber)]);
    return [
      createElement("p", {}, `Voxel ${voxel}: each subject's correlation with the mean of the others, on volumes that the alignment did not use.`),
      createTable(["Subject", "Before alignment", "After alignment", "Change"], rows),
    ];
  };
  return createSection("Intersubject correlation by subject", selection.createView(renderVoxel, createPlaceholder("Select a voxel on the map.")));
}
