"""Small files whose declared sizes exceed the limits."""

import gzip
import io
import zipfile
from fractions import Fraction

import h5py
import nibabel as nib
import numpy as np

from cinevox_services.storage.arrays import build_npy_header
from tests.support.videos import generate_numbered_frames, write_video


def _encode_nifti(*shape):
    header = nib.Nifti2Header()
    header.set_data_shape(shape)
    header.set_xyzt_units("mm", "sec")
    content = io.BytesIO()
    header.write_to(content)
    return gzip.compress(content.getvalue() + bytes(10**6))


def _encode_hdf5(*shape):
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.create_dataset("bold", shape, "f4", chunks=(100, 100))
    return content.getvalue()


def _encode_npz(*shape):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bold.npy", build_npy_header(shape, np.dtype("f4")) + bytes(10**6))
    return content.getvalue()


def iter_oversized_uploads(directory):
    """Yield (name, route, content, a substring of the expected error message)."""
    gifti = nib.GiftiImage(darrays=[nib.gifti.GiftiDataArray(np.zeros(7, "f4"))] * 2).to_bytes()
    large_frames = [np.zeros((4400, 8200, 3), np.uint8)]
    path = write_video(directory / "a.mp4", large_frames, preset="ultrafast")
    yield "pixels", "/videos", path.read_bytes(), "8200×4400"
    path = write_video(directory / "a.mkv", generate_numbered_frames(400), Fraction(1, 60))
    yield "duration", "/videos", path.read_bytes(), "21,600 s"
    recordings = [
        ("NIfTI voxels", _encode_nifti(200, 200, 200, 100), "limit is 2,000,000"),
        ("NIfTI grid", _encode_nifti(30_000, 30_000, 30_000, 2), "the limit is"),
        ("NIfTI volumes", _encode_nifti(10, 10, 10, 60_000), "limit is 50,000"),
        ("NIfTI bytes", _encode_nifti(100, 100, 100, 40_000), "160,000,000,000 bytes"),
        ("NIfTI truncated", _encode_nifti(100, 100, 100, 4000), "truncated"),
        ("HDF5 voxels", _encode_hdf5(1000, 3_000_000), "limit is 2,000,000"),
        ("HDF5 unallocated", _encode_hdf5(5000, 1_000_000), "stores fewer"),
        ("npz", _encode_npz(60_000, 60_000), "limit is 50,000"),
        ("GIFTI", gifti.replace(b'Dim0="7"', b'Dim0="2000000000"'), "limit for GIFTI"),
        ("table rows", gzip.compress(b"1,2\n" * 10**6) * 500, "too large"),
        ("table columns", gzip.compress(b"1," * 10**6) * 500, "too large"),
    ]
    for name, content, expected_message in recordings:
        yield name, "/recordings", content, expected_message
    yield "atlas grid", "/atlases", _encode_nifti(2000, 2000, 2000), "the limit is"


def send_upload(http, route, content):
    fields = {"subject": "s", "tr": 1} if route == "/recordings" else {}
    return http.post(route, files={"file": content}, data=fields)
