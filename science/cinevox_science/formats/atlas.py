"""Atlases: a named region, or none, for each position of a space."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.cifti2.cifti2_axes import LabelAxis

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.formats import brain_files, surfaces
from cinevox_science.formats.annot import read_annotation
from cinevox_science.formats.hemispheres import assign_hemispheres, parse_hemisphere
from cinevox_science.formats.label_tables import index_entries, read_label_table
from cinevox_science.formats.limits import MAX_GRID_VOXEL_COUNT
from cinevox_science.formats.mgh import is_mgh, open_mgh
from cinevox_science.formats.unsupported import reject_unsupported_format
from cinevox_science.geometry import region_names
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import Space

_MAX_LABEL_COUNT = 5000
UNKNOWN_HEMISPHERE = "unknown-hemisphere"
"""The `Space.format` of a one-hemisphere atlas whose side is assumed to be the left."""


@dataclass(frozen=True)
class _LabelMap:
    """One file's label values, their names, and its hemisphere if known."""

    values: Array
    names: Mapping[int, str] = field(default_factory=dict)
    hemisphere: str | None = None


def read_atlas(
    path: Path,
    right: Path | None = None,
    names: str | None = None,
    filename: str = "",
    right_filename: str = "",
) -> Atlas:
    """Read an atlas. `right` is the right hemisphere's file, if `path` is the left one's.

    `names` is the text of a label table, and overrides the names stored in the file. The file names
    identify annot files, which have no signature, and the hemisphere of a surface file that has no
    hemisphere metadata.
    """
    is_annot = filename.lower().endswith(".annot")
    if not (first_map := _read_hemisphere(path, filename, is_annot)):
        space, label_map = _read_whole_brain(path, filename)
        if right:
            raise InputError(f"`right` requires a GIFTI, annot or surface MGH `file`: {filename}")
        return _build_atlas(space, [label_map], names)
    label_maps = [first_map]
    if right:
        if not (right_map := _read_hemisphere(right, right_filename, is_annot)):
            raise InputError(f"`right` ({right_filename!r}) must be GIFTI, annot or surface MGH.")
        label_maps.append(right_map)
    sides, is_assumed = assign_hemispheres([label_map.hemisphere for label_map in label_maps])
    if is_assumed and is_annot:
        raise InputError(
            f"The file name {filename!r} does not indicate the annot file's hemisphere. Start it "
            "with `lh.` or `rh.`."
        )
    vertex_counts = [len(label_map.values) for label_map in label_maps]
    space = Space.from_meshes(dict(zip(sides, vertex_counts, strict=True)))
    space = replace(space, format=UNKNOWN_HEMISPHERE) if is_assumed else space
    return _build_atlas(space, label_maps, names)


def _read_hemisphere(path: Path, filename: str, is_annot: bool) -> _LabelMap | None:
    """Read a file of one label per vertex, or return None for any other kind of file."""
    hemisphere = parse_hemisphere(filename)
    if surfaces.is_gifti(path):
        image, stored_hemisphere = surfaces.read_gifti(path)
        shapes = [array.data.shape for array in image.darrays]
        if len(shapes) > 1 or shapes[0][1:] not in ((), (1,)):
            raise InputError(
                f"The GIFTI atlas has {len(shapes)} arrays, the first of shape {shapes[0]}; "
                "expected one array with one label per vertex."
            )
        rows = image.labeltable.labels
        entries = [(int(row.key), getattr(row, "label", "") or "") for row in rows]
        names = index_entries(entries, "The GIFTI label table")
        return _LabelMap(image.darrays[0].data.ravel(), names, stored_hemisphere or hemisphere)
    if is_annot:
        return _LabelMap(*read_annotation(path), hemisphere)
    if is_mgh(path):
        with open_mgh(path, "atlas") as mgh:
            if mgh.is_surface:
                grid = brain_files.build_full_grid_space(mgh.image, MAX_GRID_VOXEL_COUNT)
                values = brain_files.read_single_volume(mgh.image, "atlas").reshape(grid.shape)
                return _LabelMap(values.ravel("F"), {}, hemisphere)
    return None


def _read_whole_brain(path: Path, filename: str) -> tuple[Space, _LabelMap]:
    if brain_files.is_npy(path):
        values = brain_files.open_npy(path, "atlas")
        if values.ndim != 1 or not values.size:
            raise InputError(f"The array has shape {values.shape}; expected one label per voxel.")
        return Space.from_voxel_count(len(values)), _LabelMap(values)
    if is_mgh(path):
        with open_mgh(path, "atlas") as mgh:
            return _read_volume(mgh.image)
    if not brain_files.is_nifti(path):
        reject_unsupported_format(path, filename, "atlas")
        raise InputError(
            f"The atlas {filename!r} is not NIfTI, CIFTI, GIFTI, MGH, .npy or *.annot."
        )
    with brain_files.open_nifti(path, "atlas") as image:
        if not (axes := surfaces.get_cifti_axes(image)):
            return _read_volume(image)
        if not isinstance(axes[0], LabelAxis) or len(axes[0]) != 1:
            raise InputError(f"The CIFTI atlas, of shape {image.shape}, must be one dlabel map.")
        names = {int(label): name for label, (name, _) in axes[0].label[0].items()}
        values = np.asarray(image.dataobj).ravel()
        return surfaces.convert_axis_to_space(axes[1]), _LabelMap(values, names)


def _read_volume(image: nib.Nifti1Image) -> tuple[Space, _LabelMap]:
    space = brain_files.build_full_grid_space(image, MAX_GRID_VOXEL_COUNT)
    values = np.nan_to_num(brain_files.read_single_volume(image, "atlas"))
    positions = np.flatnonzero(values)
    return replace(space, positions=positions), _LabelMap(values[positions])


def _build_atlas(space: Space, label_maps: Sequence[_LabelMap], names_text: str | None) -> Atlas:
    """Create one region per label and file. Analyses identify regions by name, because copies of
    one atlas number them differently, so the names are made unique."""
    factorized = [_factorize_labels(label_map.values) for label_map in label_maps]
    all_labels = {label for labels, _ in factorized for label in labels}
    if space.kind == "volume":
        all_labels.add(0)  # The space omits the background.
    if not any(label_map.names for label_map in label_maps) and max(all_labels, default=0) <= 0:
        raise InputError("The atlas has no labeled voxel.")
    table = None if names_text is None else read_label_table(names_text, all_labels)
    name_tables = [
        _get_region_names(labels, label_map.names if table is None else table)
        for label_map, (labels, _) in zip(label_maps, factorized, strict=True)
    ]
    if len(name_tables) == 2 and set(name_tables[0].values()) & set(name_tables[1].values()):
        for prefix, names in zip(("L_", "R_"), name_tables, strict=True):
            names.update({label: prefix + name for label, name in names.items()})
    regions: list[str] = []
    region_indices = []
    for names, (labels, label_indices) in zip(name_tables, factorized, strict=True):
        index_by_label = {label: index for index, label in enumerate(names, len(regions))}
        lookup = np.array([index_by_label.get(label, -1) for label in labels], np.int32)
        region_indices.append(lookup[label_indices])
        regions += region_names.disambiguate_names(names).values()
    if not regions:
        raise InputError("The atlas has no labeled voxel.")
    name, label_count = Counter(regions).most_common(1)[0]
    if label_count > 1:
        raise InputError(f"{label_count} labels have the name {name!r:.60}. Send distinct `names`.")
    return Atlas(space, np.concatenate(region_indices), regions)


def _factorize_labels(values: Array) -> tuple[list[int], Array]:
    """Return the distinct labels in ascending order, and each value's index into them."""
    distinct, indices = np.unique(np.nan_to_num(values.astype(float)), return_inverse=True)
    rounded, rounded_indices = np.unique(np.rint(distinct), return_inverse=True)
    error = np.abs(distinct - np.rint(distinct)).max(initial=0)
    if (label_count := np.count_nonzero(rounded)) > _MAX_LABEL_COUNT or error > 1e-3:
        raise InputError(
            f"The atlas has {label_count:,} labels, up to {error:.3g} from an integer; expected at "
            f"most {_MAX_LABEL_COUNT:,} integers. Resample with nearest-neighbor interpolation."
        )
    return [int(label) for label in rounded], rounded_indices[indices]


def _get_region_names(labels: Sequence[int], table: Mapping[int, str]) -> dict[int, str]:
    """Return the names of those `labels` that are regions. The default name is the label."""
    names = {label: table.get(label) or (str(label) if label > 0 else "") for label in labels}
    return {label: name for label, name in names.items() if _is_region(label, name)}


def _is_region(label: int, name: str) -> bool:
    return not (region_names.is_background if label > 0 else region_names.is_label_zero_name)(name)
