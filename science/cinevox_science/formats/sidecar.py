"""A run's acquisition timing, from its file header, its BIDS sidecar and the `tr` parameter."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cinevox_science.errors import InputError

_MIN_TR_SECONDS, _MAX_TR_SECONDS = 0.05, 30.0
_TR_TOLERANCE_SECONDS = 1e-4
_SECONDS_PER_UNIT = {"sec": 1.0, "second": 1.0, "msec": 1e-3, "usec": 1e-6}


@dataclass(frozen=True)
class Sidecar:
    """Volume i was acquired at `start_time` + i × `tr` seconds, in the time base of the events.
    A field is None if the sidecar lacks it."""

    tr: float | None = None
    start_time: float | None = None


def read_sidecar(text: str) -> Sidecar:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The sidecar is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise InputError(f"The sidecar is a {type(fields).__name__}; expected a JSON object.")
    if fields.get("VolumeTiming"):
        raise InputError("The sidecar has `VolumeTiming`; Cinevox requires evenly spaced volumes.")
    return Sidecar(_get_seconds(fields, "RepetitionTime"), _get_seconds(fields, "StartTime"))


def _get_seconds(fields: dict[str, Any], name: str) -> float | None:
    if (value := fields.get(name)) is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    raise InputError(f"The sidecar's {name} is {value!r:.60}; expected a number of seconds.")


def resolve_repetition_time(
    explicit_tr: float | None, sidecar: Sidecar, header: tuple[float, str] | None = None
) -> tuple[float, list[str]]:
    """Return the repetition time in seconds, and notes.

    `explicit_tr`, in seconds, overrides the other sources. `header` is the file header's value and
    its unit, such as (2000, "msec").
    """
    tr_by_source = {}
    if header and _is_plausible_tr(tr := header[0] * _SECONDS_PER_UNIT.get(header[1], math.nan)):
        tr_by_source["header"] = round(tr, 9)
    if sidecar.tr is not None:
        tr_by_source["sidecar"] = sidecar.tr
    if explicit_tr is not None:
        return explicit_tr, [
            f"The explicit TR of {explicit_tr:g} s overrides the {source}'s {tr:g} s."
            for source, tr in tr_by_source.items()
            if abs(tr - explicit_tr) > _TR_TOLERANCE_SECONDS
        ]
    if sidecar.tr is not None and not _is_plausible_tr(sidecar.tr):
        raise InputError(
            f"The sidecar's repetition time is {sidecar.tr:g} s; expected {_MIN_TR_SECONDS:g} to "
            f"{_MAX_TR_SECONDS:g} s. Send `tr`, in seconds."
        )
    if not tr_by_source:
        cause = "This file format does not store a reliable repetition time"
        if header:
            cause = f"The header's repetition time, {header[0]:g} in unit '{header[1]}', is invalid"
        raise InputError(f"{cause}. Send `tr`, in seconds, or a `sidecar`.")
    tr = sidecar.tr or tr_by_source["header"]
    if abs(tr_by_source.get("header", tr) - tr) > _TR_TOLERANCE_SECONDS:
        raise InputError(
            f"The header gives a repetition time of {tr_by_source['header']:g} s, but the sidecar "
            f"{tr:g} s. Send the correct value as `tr`."
        )
    return tr, []


def resolve_start_time(
    sidecar: Sidecar, header_start: float, unit: str, tr: float, has_events: bool
) -> tuple[float, list[str]]:
    """Return the time of the first volume in seconds, and notes.

    `header_start` is NIfTI's `toffset` or CIFTI's `SeriesStart`, in `unit`. Within the first TR it
    is the reference time of slice timing correction. Any other value is a clock time or counts
    removed volumes, and does not tell whether the events' onsets include it.
    """
    if sidecar.start_time is not None or not header_start:
        return sidecar.start_time or 0.0, []
    start_time = round(header_start * _SECONDS_PER_UNIT.get(unit, 1.0), 9)
    if 0 < start_time < tr - _TR_TOLERANCE_SECONDS:
        return start_time, [
            f"Volume i is at {start_time:g} s + i × TR, by the header's start time."
        ]
    if not has_events:
        return 0.0, []
    raise InputError(
        f"The header's start time is {start_time:g} s, outside the first TR of {tr:g} s, so the "
        'onsets are ambiguous. Send a `sidecar`: {"StartTime": 0} if they count from the file\'s '
        f'first volume, or {{"StartTime": {start_time:g}}} if they are on the header\'s time axis.'
    )


def _is_plausible_tr(tr: float) -> bool:
    return _MIN_TR_SECONDS <= tr <= _MAX_TR_SECONDS
