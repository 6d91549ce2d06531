"""FreeSurfer's MGH format, gzipped (.mgz) or not. It stores volumes, and values on a mesh."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.freesurfer.mghformat import MGHHeader, header_dtype

from cinevox_science.errors import InputError
from cinevox_science.formats.brain_files import open_decompressed, read_prefix

# Version 1, whose upper bytes may contain an intent code; four dimensions; a data type code.
_SIGNATURE = re.compile(rb"\0..\x01(\0...){4}\0\0\0[\0-\x0a]", re.DOTALL)
# `mri_vol2surf --reshape` stores fsaverage and fsaverage6 with dimensions that fit in 16 bits.
_RESHAPED_MESH_SHAPES = ((27307, 1, 6), (20481, 1, 2))


@dataclass(frozen=True)
class MghFile:
    """`image` presents the file as NIfTI, and reads its values on demand."""

    image: nib.Nifti1Image
    stream: IO[bytes]
    footer_offset: int

    @property
    def is_surface(self) -> bool:
        shape = self.image.shape[:3]
        return shape[1:] == (1, 1) or shape in _RESHAPED_MESH_SHAPES

    @property
    def vertex_count(self) -> int:
        return math.prod(self.image.shape[:3])

    def read_repetition_time(self) -> tuple[float, str]:
        """Return the TR and its unit. This decompresses all values, so check their size first."""
        self.stream.seek(self.footer_offset)
        tr_bytes = self.stream.read(4).ljust(4, b"\0")
        return float(str(np.frombuffer(tr_bytes, ">f4")[0])), "msec"


def is_mgh(path: Path) -> bool:
    return bool(_SIGNATURE.match(read_prefix(path)))


@contextmanager
def open_mgh(path: Path, role: str) -> Iterator[MghFile]:
    """Open an MGH file lazily. `nib.MGHImage` decompresses the whole file to read the header."""
    with open_decompressed(path, role) as stream:
        header = MGHHeader(stream.read(header_dtype.itemsize), check=False)
        if not all(shape := tuple(map(int, header.get_data_shape()))):
            raise InputError(f"The {role} is an MGH file with the empty shape {shape}.")
        dtype, offset = header.get_data_dtype(), header.get_data_offset()
        values = ArrayProxy(stream, (shape, dtype, offset), mmap=False)
        image = nib.Nifti2Image(values, header.get_affine())
        yield MghFile(image, stream, offset + math.prod(shape) * dtype.itemsize)
