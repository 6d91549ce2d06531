// Plots in uPlot: time series, and maps without geometry.

import { getScaleTransforms, HIDDEN_COLOR } from "./colors.js";
import { createElement, formatNumber, setChildren } from "./dom.js";

const LINE_COLORS = ["#1b5fa8", "#e08a1e"];
const GRID_COLOR = "#dde2e9";
const AXIS = { stroke: "#586373", grid: { stroke: GRID_COLOR, width: 1 }, ticks: { show: false } };

/** Creates a plot that follows the width of `container`. `getHeight` returns CSS pixels. */
function createPlot(container, getHeight, options, data) {
  const getSize = () => ({ width: container.clientWidth, height: getHeight() });
  const plot = new uPlot({ ...getSize(), scales: { x: { time: false } }, ...options }, data, container);
  // The observer also fires before `container` is attached (the width is 0), and after its removal.
  new ResizeObserver(() => (container.isConnected ? plot.setSize(getSize()) : plot.width && plot.destroy())).observe(container);
  return plot;
}

/**
 * `lines` maps each series name to its values at `times`, which are ascending seconds. NaN is a gap.
 * With `clock`, a playhead marks its time, and a click sets it.
 */
export function createLinePlot(title, times, lines, timeLabel, clock = null) {
  const container = createElement("div", { role: "img", "aria-label": title });
  const series = Object.keys(lines).map((label, index) => ({ label, stroke: LINE_COLORS[index], width: 1.5, points: { show: false } }));
  const data = Object.values(lines).map((values) => Array.from(values, (value) => (Number.isNaN(value) ? null : value)));
  const options = { series: [{ label: "Time (s)" }, ...series], axes: [{ ...AXIS, label: timeLabel, size: 25 }, AXIS], plugins: clock ? [createPlayheadPlugin(clock)] : [] };
  createPlot(container, () => 210, options, [times, ...data]);
  return createElement("figure", {}, createElement("figcaption", {}, title), container);
}

function createPlayheadPlugin(clock) {
  const playhead = createElement("div", { class: "playhead" });
  let unsubscribe;

  function movePlayhead({ scales: { x } }) {
    playhead.hidden = clock.seconds < x.min || clock.seconds > x.max;
    playhead.style.left = `${(100 * (clock.seconds - x.min)) / (x.max - x.min)}%`;
  }

  function addPlayhead(plot) {
    plot.over.append(playhead);
    plot.over.onclick = ({ clientX }) => clock.setTime(plot.posToVal(clientX - plot.over.getBoundingClientRect().left, "x"));
    unsubscribe = clock.subscribe(() => movePlayhead(plot));
  }

  return { hooks: { init: addPlayhead, draw: movePlayhead, destroy: () => unsubscribe() } };
}

/** Plots each voxel's value against its index. */
export function createScatterViewer(parent, { onSelect }) {
  const container = createElement("div", { class: "fixed-height", role: "img", "aria-label": "Values by voxel" });
  const marker = createElement("span", { class: "marker", hidden: true });
  setChildren(parent, container);
  let [colorIndices, palette, invert, points, markedVoxelIndex] = [[], [], (value) => value, [], null];

  // uPlot has one color per series, so a hook draws the points. Positions are in canvas pixels.
  function drawPoints({ ctx, data, valToPos }) {
    const colors = [HIDDEN_COLOR, ...palette].map((color) => `rgb(${color})`);
    const size = uPlot.pxRatio * (colorIndices.length > 5000 ? 2 : colorIndices.length > 500 ? 4 : 7);
    points = data[1].map((value, index) => value !== null && [valToPos(index, "x", true), valToPos(value, "y", true)]);
    ctx.save();
    points.forEach((point, index) => {
      ctx.fillStyle = colors[colorIndices[index]];
      if (point) ctx.fillRect(point[0] - size / 2, point[1] - size / 2, size, size);
    });
    ctx.restore();
    markVoxel(markedVoxelIndex);
  }

  function markVoxel(voxelIndex) {
    markedVoxelIndex = voxelIndex;
    marker.hidden = !points[voxelIndex];
    if (!marker.hidden) [marker.style.left, marker.style.top] = points[voxelIndex].map((position) => `${position / uPlot.pxRatio}px`);
  }

  const indexAxis = { ...AXIS, label: "Voxel", size: 25, filter: (_, ticks) => ticks.map((tick) => (Number.isInteger(tick) ? tick : null)) };
  const valueAxis = { ...AXIS, size: 65, values: (_, ticks) => ticks.map((tick) => formatNumber(invert(tick))) };
  const plot = createPlot(container, () => container.clientHeight, {
    series: [{}, { paths: () => null, points: { show: false } }],
    axes: [indexAxis, valueAxis],
    legend: { show: false },
    cursor: { show: false },
    hooks: { draw: [drawPoints] },
  }, [[], []]);
  container.append(marker);
  container.onclick = ({ clientX, clientY }) => {
    const { left, top } = container.getBoundingClientRect();
    const distances = points.map((point) => (point ? Math.hypot(point[0] / uPlot.pxRatio + left - clientX, point[1] / uPlot.pxRatio + top - clientY) : Infinity));
    onSelect(distances.reduce((nearestIndex, distance, index) => (distance < distances[nearestIndex] ? index : nearestIndex), 0));
  };

  function drawMap(newColorIndices, { scale, values }) {
    const [transform, inverse] = getScaleTransforms(scale);
    [colorIndices, palette, invert] = [newColorIndices, scale.palette, inverse];
    plot.setData([[...values.keys()], Array.from(values.map(transform), (value) => (Number.isFinite(value) ? value : null))]);
  }

  return { drawMap, markVoxel };
}
