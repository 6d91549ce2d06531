"""Opening brain files. The format is detected from the content, not the file name."""

import errno
import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import IOBase
from pathlib import Path
from typing import IO, Any, cast
from xml.parsers.expat import ExpatError

import nibabel as nib
import numpy as np
import scipy  # Its `io` submodule is slow to import, and loads on first access.
from nibabel.cifti2.cifti2 import Cifti2HeaderError
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.geometry.space import Space

_PREFIX_BYTES = 4096
_NIBABEL_ERRORS = (Cifti2HeaderError, HeaderDataError, ImageFileError, WrapStructError)
_DECODER_ERRORS = (EOFError, ExpatError, zipfile.BadZipFile, zlib.error)
_STDLIB_ERRORS = (*_DECODER_ERRORS, IndexError, KeyError, OSError, OverflowError, ValueError)


@contextmanager
def convert_parser_errors(role: str) -> Iterator[None]:
    """Convert a parser's exception to `InputError`. `role` names the file in the message."""
    try:
        yield
    except InputError:
        raise
    except (*_NIBABEL_ERRORS, *_STDLIB_ERRORS, scipy.io.matlab.MatReadError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        raise InputError(f"The {role} is damaged or truncated ({type(error).__name__}).") from error


def has_file_signature(path: Path, *signatures: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(max(map(len, signatures))).startswith(signatures)


def is_npy(path: Path) -> bool:
    return has_file_signature(path, b"\x93NUMPY")


def open_npy(path: Path, role: str) -> Array:
    """Memory-map a .npy array of real numbers."""
    try:
        array: Array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, OverflowError) as error:
        raise InputError(f"The {role} is not a valid .npy array of numbers: {error}") from error
    require_real_dtype(array.dtype, role)
    return array


def require_real_dtype(dtype: np.dtype[Any], role: str) -> None:
    if dtype.kind not in "biuf":
        raise InputError(f"The {role} has dtype {dtype}; expected real numbers.")


def is_nifti(path: Path) -> bool:
    return _get_nifti_class(read_prefix(path)) is not None


def read_prefix(path: Path) -> bytes:
    """Return the first bytes of the decompressed content, which identify its format."""
    with convert_parser_errors("file"), open_stream(path) as stream:
        return stream.read(_PREFIX_BYTES)


def open_stream(path: Path) -> IO[bytes]:
    """Open a file for reading, decompressing it if it is gzipped."""
    opener: Any = gzip.open if has_file_signature(path, b"\x1f\x8b") else open
    return opener(path, "rb")  # type: ignore[no-any-return]


@contextmanager
def open_decompressed(path: Path, role: str) -> Iterator[IO[bytes]]:
    """Like `open_stream`, but converts parser errors and verifies gzip's checksum on exit."""
    with convert_parser_errors(role), open_stream(path) as stream:
        yield stream
        # gzip verifies its checksum only at the end of the file.
        while isinstance(stream, gzip.GzipFile) and stream.read(2**24):
            pass


def _get_nifti_class(prefix: bytes) -> type[nib.Nifti1Image] | None:
    if prefix[344:348] == b"n+1\0":
        return nib.Nifti1Image
    return nib.Nifti2Image if prefix[4:8] == b"n+2\0" else None


@contextmanager
def open_nifti(path: Path, role: str) -> Iterator[nib.Nifti1Image]:
    """Open a NIfTI-1 or -2 image, gzipped or not. Its values are read on demand."""
    if (image_class := _get_nifti_class(read_prefix(path))) is None:
        raise InputError(f"The {role} is not a NIfTI or MGH volume.")
    with open_decompressed(path, role) as stream:
        image = image_class.from_stream(cast(IOBase, stream))
        require_real_dtype(image.get_data_dtype(), role)
        yield image


def build_full_grid_space(image: nib.Nifti1Image, max_voxel_count: int) -> Space:
    """Return the space of all voxels in an image's grid. The size is checked before allocation,
    because a small file can declare a huge grid."""
    shape = tuple(int(size) for size in image.shape[:3])
    voxel_count = int(np.prod(shape, dtype=object))
    if not 0 < voxel_count <= max_voxel_count:
        raise InputError(f"The image has {voxel_count:,} voxels; the limit is {max_voxel_count:,}.")
    if not np.isfinite(image.affine).all():
        raise InputError(f"The image's affine is not finite: {image.affine.tolist()}.")
    code = int(image.header["sform_code"] or image.header["qform_code"] or 2)
    affine = np.asarray(image.affine, np.float64)
    return Space("volume", shape, np.arange(voxel_count), affine, format="nifti", affine_code=code)


def read_single_volume(image: nib.Nifti1Image, role: str) -> Array:
    """Return the values of a 3-D image with shape (voxel_count,), in C order."""
    if len(image.shape) < 3 or any(size != 1 for size in image.shape[3:]):
        raise InputError(f"The {role} has shape {image.shape}; expected one 3-D volume.")
    return np.asarray(image.dataobj).reshape(-1)
