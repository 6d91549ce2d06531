"""Formats that Cinevox does not read, identified so that the error can name them."""

import re
from pathlib import Path

from cinevox_science.errors import InputError
from cinevox_science.formats.brain_files import read_prefix

_TO_NIFTI = "Convert it to NIfTI"
_FROM_AFNI = "Convert it to NIfTI with 3dAFNItoNIFTI"
# A pattern for the start of the decompressed content, the format, and the remedy.
_SIGNATURES = (
    (rb"\s*type\s*=\s*\w+-attribute", "an AFNI .HEAD file", _FROM_AFNI),
    (rb"\s*(<\?xml[^>]*>\s*)?<AFNI_", "an AFNI NIML data set", "Convert it with ConvertDset"),
    (rb".{128}DICM", "a DICOM file", "Convert the series to NIfTI with dcm2niix"),
    (rb".{344}ni1\0|.{4}ni2\0", "the header of a NIfTI .hdr/.img pair", "Save it as one .nii"),
    (rb"\x5c\x01\0\0|\0\0\x01\x5c", "an Analyze header", _TO_NIFTI),
    (rb"CDF[\x01\x02]|\x89HDF.*minc-2\.0\0", "a MINC or NetCDF file", _TO_NIFTI),
    (rb"NRRD000", "an NRRD file", _TO_NIFTI),
    (rb"# === DATA DESCRIPTION FILE", "a Philips PAR header", _TO_NIFTI),
    (rb"mrtrix image", "an MRtrix image", _TO_NIFTI),
    (rb"ObjectType\s*=", "a MetaImage file", _TO_NIFTI),
    (rb"\s*FileVersion:", "a BrainVoyager file", _TO_NIFTI),
    (rb"# vtk DataFile", "a VTK file", "Convert it to GIFTI"),
    (rb"#!ascii label", "a FreeSurfer .label file", "Combine labels with mris_label2annot"),
    (rb"\xff\xff[\xfe\xff]", "a FreeSurfer surface or curvature file", "Send MGH or GIFTI values"),
    (rb"PK\x03\x04.*(\[Content_Types\]|xl/|opendocument)", "a spreadsheet", "Save it as CSV"),
    (rb"\xd0\xcf\x11\xe0", "an Excel .xls file", "Save it as CSV"),
    (rb"PAR1\x15", "a Parquet file", "Save it as CSV"),
    (rb"(RD[XA]\d\n)?X\n\0\0\0", "an R data file", "Save it as CSV"),
    (rb"\x80[\x02-\x05]", "a Python pickle", "Save the array as .npy"),
    (rb".{257}ustar", "a tar archive", "Extract it"),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", "compressed with bzip2, xz or zstd", "Decompress it"),
    (rb"version https://git-lfs", "a Git LFS pointer", "Download its content with `git lfs pull`"),
    (rb"\S*/annex/objects/", "a git-annex pointer", "Download its content with `datalad get`"),
)
# These contain raw values with no signature.
_SUFFIXES = (
    (".brik", "an AFNI .BRIK file", _FROM_AFNI),
    (".img", "the data of an Analyze or NIfTI .hdr/.img pair", "Save it as one .nii"),
    (".rec", "a Philips REC file", _TO_NIFTI),
    (".vtc", "a BrainVoyager file", _TO_NIFTI),
)


def reject_unsupported_format(path: Path, filename: str, role: str) -> None:
    """Raise InputError if the file is in a known format that is not supported.

    Call this after NIfTI, MGH, GIFTI and .npy are excluded. `role` names the file in the error.
    """
    prefix, name = read_prefix(path), filename.lower().removesuffix(".gz")
    matches = [row[1:] for row in _SIGNATURES if re.match(row[0], prefix, re.DOTALL)]
    if matches := matches or [row[1:] for row in _SUFFIXES if name.endswith(row[0])]:
        description, remedy = matches[0]
        raise InputError(f"The {role} is {description}, which Cinevox does not read. {remedy}.")
