"""The grid of a recording, and the positions of its voxels on that grid."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cinevox_science.arrays import Array

LEFT, RIGHT = "CORTEX_LEFT", "CORTEX_RIGHT"
_BILATERAL_STRUCTURES = (
    *("CORTEX", "ACCUMBENS", "AMYGDALA", "CAUDATE", "CEREBELLUM", "DIENCEPHALON_VENTRAL"),
    *("HIPPOCAMPUS", "PALLIDUM", "PUTAMEN", "THALAMUS"),
)
# Stored positions depend on this order, so append new structures only at the end.
STRUCTURES = (
    "",
    *(f"{name}_{side}" for name in _BILATERAL_STRUCTURES for side in ("LEFT", "RIGHT")),
    *("BRAIN_STEM", "CEREBELLUM", "OTHER"),
)
MAX_ALIGNMENT_VOXEL_COUNT = 5000
_STRUCTURE_STRIDE = 2**32
_AFFINE_TOLERANCE_MM = 1e-2
# The optional fields of `Space` that are serialized without conversion.
_JSON_FIELDS = ("vertices", "format", "affine_code", "parcel_names_sha256")


def encode_positions(structure: str, indices: Array) -> Array:
    """Convert vertex or flat voxel `indices` in `structure` to int64 positions of equal shape."""
    return STRUCTURES.index(structure) * _STRUCTURE_STRIDE + indices.astype(np.int64)


@dataclass(frozen=True, eq=False)
class Space:
    """A grid, and the positions on it that a recording's voxels occupy.

    `kind` is `volume`, `surface` (optionally with subcortical voxels), `parcels`, or `array` for
    data without geometry. `positions` has shape (voxel_count,). A position is a vertex index or a
    C-order index into `shape`, plus 2³² times the index of its structure in `STRUCTURES`. `affine`
    (4, 4) maps voxel indices to millimeters. `vertices` is the vertex count of each mesh.

    The other fields are for exporting in the recording's `format`: NIfTI's code for the affine's
    target space, and the bytes of a CIFTI header that lists the `parcels`.
    """

    kind: str
    shape: tuple[int, ...]
    positions: Array
    affine: Array | None = None
    vertices: dict[str, int] = field(default_factory=dict)
    format: str = "npy"
    affine_code: int = 2
    parcels: Array | None = None
    parcel_names_sha256: str | None = None

    @classmethod
    def from_voxel_count(cls, voxel_count: int, names: Sequence[str] = ()) -> "Space":
        """Build a space without geometry. The hash of `names` distinguishes column orders."""
        digest = hashlib.sha256("\n".join(names).encode()).hexdigest() if names else None
        return cls("array", (voxel_count,), np.arange(voxel_count), parcel_names_sha256=digest)

    @classmethod
    def from_meshes(cls, vertices: dict[str, int]) -> "Space":
        positions = [encode_positions(name, np.arange(count)) for name, count in vertices.items()]
        return cls("surface", (), np.concatenate(positions), None, vertices, "gifti")

    @classmethod
    def from_stored(cls, geometry: dict[str, Any], load: Callable[[Any], Array]) -> "Space":
        """The inverse of `to_stored`."""
        fields = geometry["space"]
        return cls(
            kind=fields["kind"],
            shape=tuple(fields["shape"]),
            positions=load(geometry["positions"]),
            affine=None if fields["affine"] is None else np.array(fields["affine"]),
            parcels=load(geometry["parcels"]) if geometry.get("parcels") else None,
            **{name: fields[name] for name in _JSON_FIELDS},
        )

    def to_stored(self, save: Callable[[Array], Any]) -> dict[str, Any]:
        """Serialize to JSON, with each large array replaced by the result of `save`."""
        parcels = None if self.parcels is None else save(self.parcels)
        positions = save(self.positions)
        return {"space": self.to_description(), "positions": positions, "parcels": parcels}

    def to_description(self) -> dict[str, Any]:
        """Serialize to JSON without the arrays. The hash of the positions identifies the mask."""
        return {
            "kind": self.kind,
            "shape": list(self.shape),
            "affine": None if self.affine is None else self.affine.tolist(),
            **{name: getattr(self, name) for name in _JSON_FIELDS},
            "voxels": len(self.positions),
            "mask_sha256": hashlib.sha256(self.positions.astype("<i8").tobytes()).hexdigest(),
        }

    @property
    def structures(self) -> Array:
        """Each voxel's structure; empty for plain volumes and arrays."""
        return np.asarray(np.array(STRUCTURES)[self.positions // _STRUCTURE_STRIDE])

    @property
    def indices(self) -> Array:
        """Each voxel's vertex index, or its C-order index into `shape`."""
        return self.positions % _STRUCTURE_STRIDE

    @property
    def vertex_mask(self) -> Array:
        """True for each voxel that is a mesh vertex."""
        return np.isin(self.positions // _STRUCTURE_STRIDE, [*map(STRUCTURES.index, self.vertices)])

    @property
    def fortran_indices(self) -> Array:
        """Each voxel's Fortran-order index into `shape`, as NIfTI and MGH store a volume."""
        coordinates = np.unravel_index(self.positions, self.shape)
        return np.asarray(np.ravel_multi_index(coordinates, self.shape, order="F"))

    def scatter_to_grid(self, values: Array, structure: str = "") -> Array:
        """Expand `values` (…, voxel_count) to the mesh of `structure` (…, vertex_count), or to the
        volume (…, *shape). Positions outside this space are NaN."""
        shape = (self.vertices[structure],) if structure else self.shape
        grid_positions = encode_positions(structure, np.arange(int(np.prod(shape))))
        grid = gather_by_position(grid_positions, self.positions, values)
        return grid.reshape(*values.shape[:-1], *shape)


def gather_by_position(
    target_positions: Array, positions: Array, values: Array, fill_value: float = np.nan
) -> Array:
    """Look up `values` (…, len(positions)) at `target_positions`. The result has shape
    (…, len(target_positions)), and is `fill_value` for a position that is not in `positions`."""
    order = np.argsort(positions)
    indices = order[
        np.searchsorted(positions, target_positions, sorter=order).clip(max=len(order) - 1)
    ]
    return np.where(positions[indices] == target_positions, values[..., indices], fill_value)


def has_same_grid(a: dict[str, Any], b: dict[str, Any]) -> bool:
    """Whether two results of `Space.to_description` have one grid, up to rounding in the affine.

    A surface may omit a hemisphere or the subcortex if the structures common to both match.
    """
    meshes = a["vertices"].keys() & b["vertices"].keys()
    if a["kind"] != b["kind"] or any(a["vertices"][name] != b["vertices"][name] for name in meshes):
        return False
    if not (a["shape"] and b["shape"]):
        return bool(meshes)
    name_digests = {a["parcel_names_sha256"], b["parcel_names_sha256"]} - {None}
    if a["shape"] != b["shape"] or len(name_digests) > 1:
        return False
    return a["affine"] is None or np.allclose(a["affine"], b["affine"], 0, _AFFINE_TOLERANCE_MM)


def has_same_voxels(a: dict[str, Any], b: dict[str, Any]) -> bool:
    """Whether two results of `Space.to_description` have the same grid and positions."""
    return has_same_grid(a, b) and bool(a["mask_sha256"] == b["mask_sha256"])


def compute_union_space(spaces: list[Space]) -> Space:
    """Return the union of the positions of `spaces`, which must have the same grid."""
    if all(np.array_equal(space.positions, spaces[0].positions) for space in spaces):
        return spaces[0]
    template = max(spaces, key=lambda space: len(space.shape))
    positions = np.unique(np.concatenate([space.positions for space in spaces]))
    vertices = {name: count for space in spaces for name, count in space.vertices.items()}
    return replace(template, positions=positions, vertices=vertices)


def format_space(space: dict[str, Any]) -> str:
    """Format a result of `Space.to_description` for an error message."""
    if digest := space["parcel_names_sha256"]:
        return f"{space['voxels']:,} named parcels or columns (names and order {digest[:8]})"
    if space["kind"] == "array":
        return f"an array of {space['voxels']:,} voxels"
    grids = [f"a {name} mesh of {count:,} vertices" for name, count in space["vertices"].items()]
    if space["shape"]:
        affine = np.round(space["affine"], 2)[:3].tolist()
        grids.append(f"a {'×'.join(map(str, space['shape']))} grid with affine {affine}")
    return f"{space['voxels']:,} voxels (mask {space['mask_sha256'][:8]}) on {' and '.join(grids)}"
