"""CIFTI and GIFTI files."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.cifti2.cifti2 import Cifti2Header
from nibabel.cifti2.cifti2_axes import BrainModelAxis, ParcelsAxis
from nibabel.cifti2.parse_cifti2 import Cifti2Extension

from cinevox_science.errors import InputError
from cinevox_science.formats.brain_files import convert_parser_errors, open_stream, read_prefix
from cinevox_science.formats.limits import MAX_IN_MEMORY_BYTES, check_in_memory_size
from cinevox_science.geometry.regions import Atlas
from cinevox_science.geometry.space import LEFT, RIGHT, STRUCTURES, Space, encode_positions

_CIFTI_EXTENSION_CODE = 32
# Base64 encodes 3 bytes as 4; the remainder allows for markup.
_MAX_DECOMPRESSED_GIFTI_BYTES = MAX_IN_MEMORY_BYTES * 3 // 2
_NAME_PREFIX = "CIFTI_STRUCTURE_"
HEMISPHERES = {"CortexLeft": LEFT, "CortexRight": RIGHT}


def get_cifti_axes(image: nib.Nifti1Image) -> tuple[Any, Any] | None:
    """Return the two axes of a CIFTI file, or None for plain NIfTI. `nib.load` rejects the HCP's
    files, whose voxel sizes are zero."""
    for extension in image.header.extensions:
        if extension.get_code() == _CIFTI_EXTENSION_CODE:
            header = extension.get_content()
            axes = header.get_axis(0), header.get_axis(1)
            if image.shape[4:] != (shape := tuple(map(len, axes))):
                raise InputError(f"The CIFTI axes have shape {shape}, the data {image.shape[4:]}.")
            return axes
    return None


def convert_axis_to_space(axis: Any) -> Space:
    """Convert a CIFTI brain model axis or parcels axis to a space with the same voxel order."""
    if isinstance(axis, ParcelsAxis):
        parcels = np.frombuffer(Cifti2Header.from_axes([axis]).to_xml(), np.uint8)
        space = Space.from_voxel_count(len(axis), list(axis.name))
        return replace(space, kind="parcels", format="cifti", parcels=parcels)
    if not isinstance(axis, BrainModelAxis):
        raise InputError(f"CIFTI axis 1 is {type(axis).__name__}, not brain models or parcels.")
    positions = np.empty(len(axis), np.int64)
    for name, voxel_slice, model in axis.iter_structures():
        if (structure := str(name).removeprefix(_NAME_PREFIX)) not in STRUCTURES:
            raise InputError(f"The CIFTI structure {name} is not supported.")
        indices = model.vertex
        if name not in axis.nvertices:
            indices = np.ravel_multi_index(model.voxel.T, axis.volume_shape)
        positions[voxel_slice] = encode_positions(structure, indices)
    mesh_sizes = {
        name.removeprefix(_NAME_PREFIX): int(size) for name, size in axis.nvertices.items()
    }
    shape = tuple(map(int, axis.volume_shape or ()))
    return Space("surface", shape, positions, axis.affine, mesh_sizes, "cifti")


def convert_space_to_axis(space: Space) -> Any:
    """The inverse of `convert_axis_to_space`."""
    if space.parcels is not None:
        return Cifti2Extension.from_bytes(space.parcels.tobytes()).get_content().get_axis(0)
    names, voxel_mask = np.char.add(_NAME_PREFIX, space.structures), ~space.vertex_mask
    ijk = np.full((len(names), 3), -1)
    if voxel_mask.any():
        ijk[voxel_mask] = np.column_stack(np.unravel_index(space.indices[voxel_mask], space.shape))
    vertex_indices = np.where(voxel_mask, -1, space.indices)
    mesh_sizes = {_NAME_PREFIX + name: count for name, count in space.vertices.items()}
    return BrainModelAxis(names, ijk, vertex_indices, space.affine, space.shape or None, mesh_sizes)


def convert_parcels_to_atlas(space: Space) -> Atlas:
    """Return the vertices and volume positions of the CIFTI parcels in `space`, one region each."""
    axis = convert_space_to_axis(space)
    shape = tuple(map(int, axis.volume_shape or ()))
    sides = [side for side in (LEFT, RIGHT) if _NAME_PREFIX + side in axis.nvertices]
    parcel_positions = []
    for vertices, ijk in zip(axis.vertices, axis.voxels, strict=True):
        indices = {side: vertices.get(_NAME_PREFIX + side, ()) for side in sides}
        indices["OTHER"] = np.ravel_multi_index(ijk.T, shape) if len(ijk) else ()
        parts = [encode_positions(name, np.asarray(indices[name])) for name in indices]
        parcel_positions.append(np.concatenate(parts))
    labels = np.repeat(np.arange(len(axis)), [len(positions) for positions in parcel_positions])
    mesh_sizes = {side: int(axis.nvertices[_NAME_PREFIX + side]) for side in sides}
    positions = np.concatenate(parcel_positions)
    dense_space = Space("surface", shape, positions, axis.affine, mesh_sizes, "cifti")
    return Atlas(dense_space, labels, [str(name) for name in axis.name])


def is_gifti(path: Path) -> bool:
    return b"<GIFTI" in read_prefix(path)


def read_gifti(path: Path) -> tuple[nib.GiftiImage, str | None]:
    """Read a GIFTI file, gzipped or not. Also return the hemisphere that its metadata declare."""
    with convert_parser_errors("GIFTI file"), open_stream(path) as stream:
        check_in_memory_size(_count_declared_values(stream.read(2**20)), "GIFTI", "CIFTI")
        # Seeking in a gzip stream discards the decompressed data, so it needs no memory.
        stream.seek(max_bytes := max(path.stat().st_size, _MAX_DECOMPRESSED_GIFTI_BYTES))
        if stream.read(1):
            raise InputError(f"The GIFTI content exceeds {max_bytes:,} bytes. Save it as CIFTI.")
        stream.seek(0)
        # When parsing bytes, nibabel does not follow a reference to another file.
        image = nib.GiftiImage.from_bytes(stream.read())
    if not image.darrays:
        raise InputError("The GIFTI file contains no data arrays.")
    structure = {**image.darrays[0].meta, **image.meta}.get("AnatomicalStructurePrimary")
    return image, HEMISPHERES.get(structure or "")


def _count_declared_values(prefix: bytes) -> int:
    """Return the array count times the size of the first."""
    header = prefix.partition(b"<Data>")[0]
    return math.prod(map(int, re.findall(rb'(?:NumberOfDataArrays|Dim\d)="(\d+)"', header)))
