"""Writers of responses (volume_count, voxel_count) in each supported file format."""

import gzip

import h5py
import nibabel as nib
import numpy as np
from nibabel.cifti2.cifti2_axes import BrainModelAxis, ParcelsAxis, SeriesAxis
from nibabel.gifti import GiftiDataArray, GiftiMetaData
from scipy.io import savemat

from cinevox_science.formats.recording import ReadOptions, open_recording

AFFINE = np.array([[-2.0, 0, 0, 90], [0, 2, 0.25, -126], [0, 0, 2.5, -72], [0, 0, 0, 1]])


def read_recording(path, **options):
    with open_recording(path, ReadOptions(**options)) as series:
        return series, np.concatenate(list(series.iter_chunks()), series.chunk_axis)


def write_nifti_series(path, values, mask, tr=0.0, image_class=nib.Nifti1Image):
    volumes = np.zeros((*mask.shape, len(values)), np.float32)
    volumes[mask] = values.T
    image = image_class(volumes, AFFINE)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = tr
    nib.save(image, path)
    return path


def write_nifti_volume(path, values):
    nib.save(nib.Nifti1Image(values.astype(np.int16), AFFINE), path)
    return path


def write_cifti(path, values, brain_axis, tr):
    nib.save(nib.Cifti2Image(values, (SeriesAxis(0, tr, len(values)), brain_axis)), path)
    return path


def build_cortex_axis(vertex_count):
    return BrainModelAxis.from_surface(np.arange(vertex_count)[::-1] * 2, 32492, "CortexLeft")


def build_parcels_axis(parcel_count):
    brain_axis = build_cortex_axis(parcel_count)
    parcels = [(f"={index}", brain_axis[index : index + 1]) for index in range(parcel_count)]
    return ParcelsAxis.from_brain_models(parcels)


def build_grayordinate_axis(public_data):
    """The HCP's 59,412 vertices, and 31,870 voxels of a synthetic subcortex."""
    atlas = nib.Nifti2Image.from_filename(public_data / "brain-files" / "glasser.dlabel.nii")
    brain_axis = atlas.header.extensions[0].get_content().get_axis(1)
    mask = np.zeros((91, 109, 91), bool)
    mask[20:60, 30:70, 20:60].flat[:31_870] = True
    return brain_axis + BrainModelAxis.from_mask(mask, "ThalamusLeft", AFFINE)


def write_gifti(path, values, side):
    meta = GiftiMetaData(AnatomicalStructurePrimary=f"Cortex{side}")
    arrays = [GiftiDataArray(np.ascontiguousarray(row, np.float32)) for row in values]
    nib.save(nib.GiftiImage(darrays=arrays, meta=meta), path)
    return path


def write_mat73(path, **arrays):
    """Write HDF5 after a MATLAB header, with each array's axes reversed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            dataset = file.create_dataset(name, data=array.T, compression="gzip")
            dataset.attrs["MATLAB_class"] = b"single"
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(128))


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["run/bold"], file["tr"] = values, 1.0


def write_table(path, values, delimiter=",", has_decimal_comma=False):
    text = "\r\n".join(delimiter.join(f"{value:.9g}" for value in row) for row in values.tolist())
    content = (text.replace(".", ",") if has_decimal_comma else text).encode()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


MATRIX_WRITERS = {
    "a.npy": np.save,
    "fortran.npy": lambda path, values: np.save(path, np.asfortranarray(values, ">f8")),
    "a.npz": lambda path, values: np.savez_compressed(path, bold=values, tr=1, name="s1"),
    "a.h5": write_hdf5,
    "v5.mat": lambda path, values: savemat(path, {"bold": values, "note": "text"}),
    "struct.mat": lambda path, values: savemat(path, {"s": {"bold": values}}, do_compression=True),
    "v73.mat": lambda path, values: write_mat73(path, bold=values),
    "a.csv": write_table,
    "a.tsv.gz": lambda path, values: write_table(path, values, "\t"),
    "european.csv": lambda path, values: write_table(path, values, ";", has_decimal_comma=True),
}
