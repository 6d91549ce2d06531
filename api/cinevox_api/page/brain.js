// The rotatable view of the inflated cortex, in NiiVue.

import * as api from "./api.js";
import { HIDDEN_COLOR } from "./colors.js";
import { createElement, setChildren } from "./dom.js";
import { decodeArray } from "./map-data.js";
import { formatQuery } from "./state.js";

const MARKER_COLOR = [255, 0, 200];
const MARKER_RADIUS_MM = 3;
// The light is at the camera, so that surfaces facing it have the color bar's colors.
const FRAGMENT_SHADER = `#version 300 es
precision highp float;
in vec4 vClr;
in vec3 vN;
out vec4 color;
void main() { color = vec4(vClr.rgb * (0.6 + 0.4 * abs(normalize(vN).z)), 1.0); }`;
let scriptPromise;

function loadNiiVue() {
  scriptPromise ??= new Promise((onload, reject) => {
    const onerror = () => reject(new Error("NiiVue could not be loaded."));
    document.head.append(createElement("script", { src: "/page/niivue/niivue.umd.js", onload, onerror }));
  });
  return scriptPromise;
}

export async function createRotatableViewer(container, { result, display, signal, onSelect }) {
  if (!createElement("canvas").getContext("webgl2")) throw new Error("The rotatable view requires WebGL 2, which this browser lacks.");
  const { atlas, mesh_sizes } = display.catalog;
  const [encodedIndices] = await Promise.all([api.fetchJson(`/results/${result.id}/vertices?${formatQuery({ atlas })}`), loadNiiVue()]);
  const viewer = new niivue.Niivue({ backColor: [1, 1, 1, 1], dragAndDropEnabled: false, isOrientCube: true, loadingText: "", logLevel: "error", show3Dcrosshair: false });
  const canvas = createElement("canvas", { role: "img", "aria-label": "The rotatable cortex" });
  setChildren(container, createElement("div", { class: "fixed-height" }, canvas));
  await viewer.attachToCanvas(canvas);
  signal.addEventListener("abort", () => viewer.cleanup());
  const sides = Object.keys(mesh_sizes);
  await viewer.loadMeshes(sides.map((side) => ({ url: `/meshes/${mesh_sizes[side]}/${side}`, name: `${side}.surf.gii` })));
  const hemispheres = await Promise.all(sides.map(async (side, index) => ({ mesh: viewer.meshes[index], voxelIndices: await decodeArray(encodedIndices[side], Int32Array) })));
  const shader = viewer.setCustomMeshShader(FRAGMENT_SHADER, "Headlight");
  for (const { mesh } of hemispheres) viewer.setMeshShader(mesh.id, shader);
  viewer.setSliceType(niivue.SLICE_TYPE.RENDER);
  viewer.setRenderAzimuthElevation(sides[0] === "left" ? 55 : 305, 10);
  addPicking(viewer, hemispheres, onSelect);
  let [colorIndices, palette, markedVoxelIndex] = [[], [], null];

  function paintMeshes() {
    for (const { mesh, voxelIndices } of hemispheres) {
      const markedVertexIndex = voxelIndices.indexOf(markedVoxelIndex);
      const getOffset = (vertexIndex, axis) => mesh.pts[3 * vertexIndex + axis] - mesh.pts[3 * markedVertexIndex + axis];
      const isMarked = (vertexIndex) => markedVertexIndex >= 0 && Math.hypot(getOffset(vertexIndex, 0), getOffset(vertexIndex, 1), getOffset(vertexIndex, 2)) < MARKER_RADIUS_MM;
      mesh.rgba255 = new Uint8Array(4 * voxelIndices.length).fill(255);
      voxelIndices.forEach((voxelIndex, vertexIndex) => {
        mesh.rgba255.set(isMarked(vertexIndex) ? MARKER_COLOR : (palette[colorIndices[voxelIndex] - 1] ?? HIDDEN_COLOR), 4 * vertexIndex);
      });
      mesh.updateMesh(viewer.gl);
    }
    viewer.drawScene();
  }

  return {
    drawMap(newColorIndices, { scale }) {
      [colorIndices, palette] = [newColorIndices, scale.palette];
      paintMeshes();
    },
    markVoxel(voxelIndex) {
      markedVoxelIndex = voxelIndex;
      paintMeshes();
    },
  };
}

function addPicking(viewer, hemispheres, onSelect) {
  let pointerDownPosition;
  viewer.canvas.onpointerdown = ({ x, y }) => (pointerDownPosition = [x, y]);
  viewer.canvas.onclick = ({ x, y, offsetX, offsetY }) => {
    if (Math.hypot(x - pointerDownPosition[0], y - pointerDownPosition[1]) > 4) return;
    // NiiVue runs its depth picker only on a double click.
    const previousCrosshair = viewer.scene.crosshairPos;
    viewer.mousePos = [offsetX, offsetY].map((pixels) => pixels * viewer.uiData.dpr);
    viewer.uiData.mouseDepthPicker = true;
    viewer.drawScene();
    if (viewer.scene.crosshairPos === previousCrosshair) return;
    const positionMm = viewer.frac2mm(viewer.scene.crosshairPos, 0, true);
    const nearestVertices = hemispheres.map(({ mesh, voxelIndices }) => {
      const [vertexIndex, distance] = mesh.indexNearestXYZmm(...positionMm);
      return { voxelIndex: voxelIndices[vertexIndex], distance };
    });
    const [{ voxelIndex }] = nearestVertices.sort((a, b) => a.distance - b.distance);
    if (voxelIndex >= 0) onSelect(voxelIndex);
  };
}
