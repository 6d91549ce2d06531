"""The natural-movie data set of Shi et al., as Purdue publishes it.

According to its README, a run ends 12 s after the 480 s movie. Acquisition starts 2 s after the
movie for the training segments and test1 (245 volumes), and with it for test2 to test5 (246).
"""

import re
import zlib
from pathlib import Path
from typing import Any
from xml.parsers.expat import ExpatError

import nibabel as nib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from cinevox.datasets.dataset import Dataset, Event, Run, glob_visible
from cinevox.datasets.filters import Patterns, select_labels
from cinevox.errors import Refused, convert_read_errors

_TR = 2.0
# Volume count -> (onset, skip). The authors' code also discards these leading volumes.
_TIMING = {245: (-2.0, 1), 246: (0.0, 2)}
_FILE_SUFFIXES = {"cifti": r"_Atlas\.dtseries\.nii", "mni": r"[_.]mni\.nii\.gz"}
_MISTIMED_RUN = ("subject3", "test2_9")


def read_directory(
    root: Path,
    space: str = "cifti",
    mask: Path | None = None,
    onset: float | None = None,
    subject: Patterns = None,
) -> Dataset:
    if space not in _FILE_SUFFIXES:
        raise Refused(f"`space` is {space!r}; this data set has {' and '.join(_FILE_SUFFIXES)}.")
    run_names = {}
    for path in glob_visible(root, f"**/subject*/fmri/*/{space}/*"):
        pattern = rf"({re.escape(path.parents[1].name)}_\d+){_FILE_SUFFIXES[space]}"
        if match := re.fullmatch(pattern, path.name):
            run_names[path] = match[1]
    if not run_names:
        raise Refused(f"{root} has no runs such as subject1/fmri/seg1/{space}/seg1_1_….")
    labels = (path.parents[3].name for path in run_names)
    dataset, subjects = Dataset(), select_labels(labels, subject, "subject", "subject")
    candidates = glob_visible(root, "stimuli") or glob_visible(root, "*/stimuli")
    stimulus_directory = next(iter(candidates), root / "stimuli")
    for path, run_name in run_names.items():
        segment, run_subject = path.parents[1].name, path.parents[3].name
        if run_subject not in subjects:
            continue
        if (run_subject, run_name) == _MISTIMED_RUN:
            dataset.notes.append(
                f"{run_subject}'s {run_name} is excluded: the data set's README reports that its "
                "acquisition is offset from the movie by about 10 s."
            )
            continue
        run_onset, skip = _get_timing(path) if onset is None else (onset, max(0, int(onset // _TR)))
        fields = {"tr": _TR, "skip": skip} | ({"mask": mask} if mask else {})
        event = Event(stimulus_directory / f"{segment}.mp4", run_onset)
        dataset.runs.append(Run(run_subject, path, [event], fields, segment.startswith("test")))
    return dataset


def _get_timing(path: Path) -> tuple[float, int]:
    """Return the run's onset and `skip`, from the volume count in its header."""
    error_types = ImageFileError, HeaderDataError, ExpatError, EOFError, zlib.error
    with convert_read_errors(f"{path} as NIfTI or CIFTI", *error_types):
        image: Any = nib.load(path)
    volume_count = image.shape[0 if isinstance(image, nib.Cifti2Image) else -1]
    if volume_count not in _TIMING:
        raise Refused(f"{path} has {volume_count} volumes, not 245 or 246. Specify `onset`.")
    return _TIMING[volume_count]
