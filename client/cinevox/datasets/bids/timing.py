"""A run's repetition time and the time of its first volume."""

from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from cinevox.datasets.bids.annex import NotFetchedError, read_fetched_text, read_json
from cinevox.datasets.bids.files import BidsFile, FileIndex, is_preprocessed
from cinevox.errors import Refused

_TIMING_FIELDS = ("RepetitionTime", "StartTime", "VolumeTiming")
# Outputs of one scan that differ only in these entities have the same timing.
_SPATIAL_ENTITIES = ("space", "cohort", "res", "den", "hemi", "desc")


def read_timing(
    run: BidsFile, pipeline: FileIndex, raw: FileIndex, has_tr: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the timing fields for the sidecar of `run`, and notes by topic.

    Older fMRIPrep versions write no sidecar for GIFTI. Another output of the same scan is the
    first substitute, because only it has the `StartTime` of slice timing correction; the raw
    data set is the second. `has_tr` is True if the user specified the repetition time.
    """
    metadata, notes = pipeline.read_metadata(run), {}
    if not _has_volume_times(metadata) and (sidecar := _find_sibling_sidecar(run, pipeline)):
        metadata = read_json(sidecar) | metadata
        notes["sibling timing"] = f"{run.path.name} takes its timing from {sidecar.name}."
    if not _has_volume_times(metadata) and not has_tr:
        if raw_timing := _select_timing_fields(raw.read_metadata(run)):
            metadata = raw_timing | metadata
            notes["raw timing"] = f"{run.path.name} takes its TR from the raw data set."
        elif run.extension == ".func.gii":
            raise Refused(
                f"No sidecar in {pipeline.root} or {raw.root} contains the RepetitionTime of "
                f"{run.path.name}. Specify `tr`, in seconds."
            )
    timing = _select_timing_fields(metadata)
    is_start_known = "StartTime" in metadata or metadata.get("SliceTimingCorrected") is False
    if is_start_known or not is_preprocessed(run.path):
        return timing, notes
    is_corrected = _read_slice_correction(run, pipeline)
    if is_corrected is False:
        return timing, notes
    mean_slice_time = _read_mean_slice_time(run, raw)
    if is_corrected and mean_slice_time is not None:
        timing["StartTime"] = mean_slice_time
        notes["start time"] = (
            f"{run.path.name} is slice-time corrected according to fMRIPrep's report, so its "
            f"StartTime is the mean slice time, {mean_slice_time:g} s."
        )
    elif is_corrected or metadata.get("SliceTimingCorrected") or mean_slice_time is not None:
        notes["unknown start time"] = (
            f"{run.path.name} has no StartTime, and its header's or 0 s is used. If it is "
            "slice-time corrected, fetch fMRIPrep's figures/*_desc-summary_bold.html, or set "
            f"`StartTime` (about TR / 2) in {pipeline.root / 'bold.json'}."
        )
    return timing, notes


def _has_volume_times(metadata: dict[str, Any]) -> bool:
    return "RepetitionTime" in metadata or "VolumeTiming" in metadata


def _select_timing_fields(metadata: dict[str, Any]) -> dict[str, Any]:
    return {name: metadata[name] for name in _TIMING_FIELDS if name in metadata}


def _find_sibling_sidecar(run: BidsFile, pipeline: FileIndex) -> Path | None:
    for sidecar in pipeline.list_files(run.relative_directory, "bold", ".json"):
        if (
            sidecar.entities.get("desc", "preproc") == "preproc"
            and sidecar.is_applicable_to(run, _SPATIAL_ENTITIES)
            and _has_volume_times(read_json(sidecar.path))
        ):
            return sidecar.path
    return None


def _read_slice_correction(run: BidsFile, pipeline: FileIndex) -> bool | None:
    """Return whether fMRIPrep's report says that slice timing was corrected, or None if unknown.

    Versions that write no `StartTime` use the default reference of 3dTshift, the mean slice time.
    """
    for level in run.relative_directory.parents[:-1]:
        for report in pipeline.list_files(level / "figures", "bold", ".html"):
            if report.entities.get("desc") == "summary" and report.is_applicable_to(run, ("desc",)):
                with suppress(NotFetchedError):
                    return "Slice timing correction: Applied" in read_fetched_text(report.path)
    return None


def _read_mean_slice_time(run: BidsFile, raw: FileIndex) -> float | None:
    try:
        return round(fmean(raw.read_metadata(run)["SliceTiming"]), 6)
    except KeyError, TypeError, ValueError, NotFetchedError, Refused:
        return None
