// Draws the panels of /results/{id}/maps/{name}/view. Each pixel has a voxel index, so coloring and picking are lookups.

import { createElement, setChildren } from "./dom.js";

/** Every viewer returns {drawMap(colorIndices, display), markVoxel(voxelIndex)}. */
export function createPanelViewer(container, { display, onSelect }) {
  const { panels, column_count } = display.view;
  const painters = panels.map((panel) => createPanelPainter(panel, onSelect));
  const grid = createElement("div", { class: `panels columns-${column_count}` }, painters.map(({ element }) => element));
  setChildren(container, grid);
  return {
    drawMap: (colorIndices, { scale }) => painters.forEach(({ drawMap }) => drawMap(colorIndices, scale.palette)),
    markVoxel: (voxelIndex) => painters.forEach(({ markVoxel }) => markVoxel(voxelIndex)),
  };
}

function createPanelPainter({ title, directions, width, height, voxelIndices, underlay, brightness, region_labels }, onSelect) {
  const canvas = createElement("canvas", { width, height, role: "img", "aria-label": title });
  const marker = createElement("span", { class: "marker", hidden: true });
  const image = new ImageData(width, height);
  image.data.fill(255);

  canvas.onclick = ({ offsetX, offsetY }) => {
    const [x, y] = [offsetX, offsetY].map((offset) => Math.floor((offset * width) / canvas.clientWidth));
    const voxelIndex = voxelIndices[y * width + x];
    if (voxelIndex >= 0) onSelect(voxelIndex);
  };

  function drawMap(colorIndices, palette) {
    const [pixels, colors] = [image.data, Uint8Array.from([[0, 0, 0], ...palette].flat())];
    for (let index = 0; index < voxelIndices.length; index++) {
      const colorIndex = voxelIndices[index] < 0 ? 0 : colorIndices[voxelIndices[index]];
      for (let channel = 0; channel < 3; channel++) {
        const level = colorIndex ? colors[3 * colorIndex + channel] : underlay[index];
        pixels[4 * index + channel] = Math.floor((level * brightness[index]) / 255);
      }
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
  }

  /** Marks the voxel's pixel that is nearest to the centroid of all its pixels. */
  function markVoxel(voxelIndex) {
    const points = [];
    for (let index = voxelIndices.indexOf(voxelIndex); index >= 0; index = voxelIndices.indexOf(voxelIndex, index + 1)) {
      points.push([index % width, Math.floor(index / width)]);
    }
    marker.hidden = points.length === 0;
    if (marker.hidden) return;
    const [centerX, centerY] = [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
    const getDistance = ([x, y]) => Math.hypot(x - centerX, y - centerY);
    const [x, y] = points.reduce((nearest, point) => (getDistance(point) < getDistance(nearest) ? point : nearest));
    positionElement(marker, (x + 0.5) / width, (y + 0.5) / height);
  }

  const labels = region_labels.map(([text, x, y]) => positionElement(createElement("span", { class: "region-label" }, text), x, y));
  const frame = createElement("div", { class: "panel-image" }, canvas, labels, marker);
  const caption = createElement("figcaption", {}, [directions[0], title, directions[1]].map((text) => createElement("span", {}, text)));
  const element = createElement("figure", {}, caption, frame);
  element.style.setProperty("--aspect-ratio", String(width / height));
  return { element, drawMap, markVoxel };
}

/** `x` and `y` are fractions of the parent's size. */
function positionElement(element, x, y) {
  Object.assign(element.style, { left: `${100 * x}%`, top: `${100 * y}%` });
  return element;
}
