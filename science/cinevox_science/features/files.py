"""User-supplied features of one stimulus: an array at any rate, or a table of timed annotations."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy import sparse

from cinevox_science.arrays import BLOCK_ELEMENT_COUNT, Array
from cinevox_science.errors import InputError
from cinevox_science.features.layout import RESAMPLED_RATE, FeatureLayout, find_spelling_variants
from cinevox_science.features.resampling import resample_intervals, resample_rows
from cinevox_science.formats import brain_files, feature_tables
from cinevox_science.formats.containers import is_container, open_container
from cinevox_science.formats.feature_tables import TABLE_NAME, FeatureTable
from cinevox_science.formats.limits import Limits
from cinevox_science.formats.tables import is_missing_value
from cinevox_science.formats.unsupported import reject_unsupported_format
from cinevox_science.formats.video import count_samples

MAX_VALUE_COUNT = 250_000_000
_ROLE = "feature file"
# An annotation of zero duration has the area of 1 s, as in SPM, within this many seconds.
_IMPULSE_SECONDS = 1e-3
_EXCLUSION_REMEDY = " Correct it, list it in `categorical`, or select the other `columns`."
# BIDS defines this column as categorical, even if it has numbers.
_CATEGORY_COLUMN = "trial_type"


@dataclass(frozen=True)
class FeatureFileOptions:
    """The fields of an upload. `duration` is the stimulus's, in seconds."""

    duration: float
    rate: float | None = None
    offset: float | None = None
    variable: str | None = None
    columns: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    filename: str = ""
    temporary_directory: Path | None = None


@dataclass(frozen=True)
class FeatureFile:
    """`values` are float32, at no more than `RESAMPLED_RATE` rows per second. `source_rate` is the
    file's, and None for annotations."""

    values: Array
    layout: FeatureLayout
    source_rate: float | None
    notes: list[str]


def read_feature_file(path: Path, options: FeatureFileOptions) -> FeatureFile:
    if not brain_files.is_npy(path):
        reject_unsupported_format(path, options.filename, _ROLE)
    if options.variable and not is_container(path):
        raise InputError(f"`variable` ({options.variable!r}) requires a .npz, HDF5 or MAT file.")
    with ExitStack() as stack:
        if brain_files.is_npy(path):
            return read_feature_array(brain_files.open_npy(path, _ROLE), options)
        if not is_container(path):
            return _read_table(path, options)
        directory = Path(stack.enter_context(TemporaryDirectory(dir=options.temporary_directory)))
        limits = Limits(max_voxel_count=2**40, max_volume_count=2**40)
        source = stack.enter_context(
            open_container(path, options.variable, limits, directory, _ROLE)
        )
        values = source.values if isinstance(source.values, np.ndarray) else source.values[()]
        return read_feature_array(values.T if source.is_transposed else values, options)


def read_feature_array(values: Array, options: FeatureFileOptions) -> FeatureFile:
    """`values` are (row_count, column_count), or the transpose if only that fits the stimulus."""
    if values.ndim not in (1, 2) or not values.size:
        raise InputError(f"The features have shape {values.shape}; expected (rows, features).")
    brain_files.require_real_dtype(values.dtype, _ROLE)
    if options.categorical:
        raise InputError("`categorical` requires a table with a header; got an array.")
    values, notes = values.reshape(len(values), -1), []
    if not _fits_duration(len(values), options) and _fits_duration(values.shape[1], options):
        notes.append(
            f"The array {values.shape} was transposed, since its columns fit the stimulus."
        )
        values = values.T
    _check_length(len(values), options)
    _check_finite(values)
    return _resample_samples(values, _name_columns(values.shape[1], options), (), options, notes)


def _read_table(path: Path, options: FeatureFileOptions) -> FeatureFile:
    expected_row_count = count_samples(options.duration, options.rate) if options.rate else None
    table = feature_tables.build_table(feature_tables.read_feature_rows(path), expected_row_count)
    if table.timing_indices:
        return _read_annotations(table, options)
    if options.rate and not _fits_duration(len(table.rows), options):
        transposed = feature_tables.transpose_table(table)
        is_numbered = all(any(map(str.isdecimal, name)) for name in table.names[1:])
        if is_numbered and _fits_duration(len(transposed.rows), options):
            table = transposed
            table.notes.append("The table was transposed, since its columns fit the stimulus.")
    time_indices, times = table.find_time_columns()
    if times is not None:
        options = _apply_times(times, options)
    _check_length(len(table.rows), options)
    values, names, categorical = _encode_columns(table, time_indices, options)
    return _resample_samples(values, names, categorical, options, table.notes)


def _apply_times(times: Array, options: FeatureFileOptions) -> FeatureFileOptions:
    """Take `rate` from a column of `times`, or check it against them."""
    rate = float(f"{(len(times) - 1) / (times[-1] - times[0]):.6g}")
    if options.rate and not np.isclose(options.rate, rate, 0.01):
        raise InputError(
            f"`rate` is {options.rate:g}, but the {TABLE_NAME}'s times in seconds give {rate:g}."
        )
    # The first time may denote the start, the center or the end of the first interval.
    if options.offset is None and not 0 <= times[0] * rate <= 1.01:
        options = replace(options, offset=float(times[0]) + 0.5 / rate)
    return replace(options, rate=options.rate or rate)


def _read_annotations(table: FeatureTable, options: FeatureFileOptions) -> FeatureFile:
    if options.offset is not None:
        raise InputError("`offset` does not apply to annotations. Add it to their `onset`.")
    onsets, durations = (table.parse_column(index) for index in table.timing_indices)
    tolerance = _get_tolerance(options.duration)
    is_invalid = (durations < 0) | (onsets < -tolerance)
    is_invalid |= onsets + durations > options.duration + tolerance
    for index in np.flatnonzero(is_invalid)[:1]:
        raise InputError(
            f"Line {table.rows[index].line_number} of the {TABLE_NAME} has the onset "
            f"{onsets[index]:g} and the duration {durations[index]:g}, but the stimulus lasts from "
            f"0 to {options.duration:g} s. Both are in seconds, and `onset` is from its start."
        )
    excluded_indices = [*table.timing_indices, *table.find_time_columns()[0]]
    if options.columns or len(excluded_indices) < table.width:
        values, names, categorical = _encode_columns(table, excluded_indices, options)
    else:
        values, names, categorical = sparse.csr_array(np.ones((len(onsets), 1))), ["event"], []
    if (is_impulse := durations == 0).any():
        table.notes.append(f"{is_impulse.sum():,} annotations of duration 0 have the area of 1 s.")
        onsets = np.where(
            is_impulse, np.clip(onsets, 0, options.duration - _IMPULSE_SECONDS), onsets
        )
        durations = np.where(is_impulse, _IMPULSE_SECONDS, durations)
        values = sparse.diags_array(np.where(is_impulse, 1 / _IMPULSE_SECONDS, 1)) @ values
    layout = FeatureLayout(
        RESAMPLED_RATE, 0.0, len(names), (*names,), (*categorical,), not table.rows
    )
    _check_size(layout, options)
    resampled = resample_intervals(
        onsets, onsets + durations, values, layout.rate, layout.offset, options.duration
    )
    return FeatureFile(resampled, layout, None, table.notes)


def _encode_columns(
    table: FeatureTable, time_indices: Sequence[int], options: FeatureFileOptions
) -> tuple[Any, list[str], list[str]]:
    """Return the selected columns as a matrix with one indicator per category, its column names,
    and the names of the categorical columns."""
    indices = [index for index in range(table.width) if index not in time_indices]
    if not table.timing_indices and time_indices:
        listing = ", ".join(repr(table.names[i] if table.names else i + 1) for i in time_indices)
        table.notes.append(f"These columns contain times or indices, and were excluded: {listing}.")
    if not indices:
        raise InputError(f"The {TABLE_NAME} has no column of features.")
    if not table.names or feature_tables.is_range([table.names[index] for index in indices]):
        if options.categorical:
            raise InputError(f"`categorical` requires a header, which the {TABLE_NAME} lacks.")
        values = np.column_stack([table.parse_column(index) for index in indices])
        return values, _name_columns(len(indices), options), []
    for name in (*(options.columns or ()), *(options.categorical or ())):
        if name not in table.names:
            raise InputError(f"The {TABLE_NAME} has no column {name!r}; it has {table.names[:20]}.")
    if options.columns:
        indices = [table.names.index(name) for name in dict.fromkeys(options.columns)]
    blocks, names, categorical = [], [], []
    for index in indices:
        name = table.names[index]
        is_declared = name in (options.categorical or ())
        if table.rows and (is_declared or name == _CATEGORY_COLUMN or table.is_text_column(index)):
            cells = table.get_cells(index)
            rows = [row for row, cell in enumerate(cells) if not is_missing_value(cell)]
            categories, codes = np.unique(np.array(cells, object)[rows], return_inverse=True)
            if not is_declared and (variants := find_spelling_variants(categories)):
                raise InputError(
                    f"Column {name!r} of the {TABLE_NAME} has both {variants[0]!r} and "
                    f"{variants[1]!r}. Correct one, or list it in `categorical` if they differ."
                )
            shape = len(cells), len(categories)
            blocks.append(sparse.csr_array((np.ones(len(rows)), (rows, codes)), shape))
            names += [f"{name}={category}" for category in categories]
            categorical.append(name)
        else:
            blocks.append(sparse.csr_array(table.parse_column(index, _EXCLUSION_REMEDY)[:, None]))
            names.append(name)
    if not names:
        raise InputError(f"The {TABLE_NAME} has no value in the columns {categorical[:20]}.")
    if len(set(names)) < len(names):
        raise InputError(f"A column of the {TABLE_NAME} is named like a category: COLUMN=VALUE.")
    matrix = sparse.hstack(blocks, "csr")
    if not table.timing_indices:
        _check_size(FeatureLayout(len(table.rows) / options.duration, 0, len(names)), options)
    return matrix if table.timing_indices else matrix.astype("f4").toarray(), names, categorical


def _name_columns(column_count: int, options: FeatureFileOptions) -> list[str]:
    names = list(options.columns or ())
    if names and not len(names) == len(set(names)) == column_count:
        raise InputError(
            f"`columns` has {len(names):,} names, {len(set(names)):,} of them distinct, but the "
            f"features have {column_count:,} columns."
        )
    return names


def _resample_samples(
    values: Array,
    names: Sequence[str],
    categorical: Sequence[str],
    options: FeatureFileOptions,
    notes: list[str],
) -> FeatureFile:
    rate = _get_rate(options)
    offset = 0.5 / rate if options.offset is None else options.offset
    layout = source = FeatureLayout(rate, offset, values.shape[1], (*names,), (*categorical,))
    if rate > RESAMPLED_RATE or offset not in (0, 0.5 / rate):
        layout = replace(source, rate=RESAMPLED_RATE, offset=0.0)
    _check_size(layout, options)
    return FeatureFile(resample_rows(values, source, layout, options.duration), layout, rate, notes)


def _get_rate(options: FeatureFileOptions) -> float:
    if options.rate is None:
        raise InputError(
            "`rate`, in rows per second, is required unless the file is a table with the columns "
            "`onset` and `duration`, or `time`."
        )
    return options.rate


def _get_tolerance(duration: float) -> float:
    """Return the seconds by which rounding and dropped frames may change a length."""
    return min(1.0, 0.05 * duration)


def _fits_duration(row_count: int, options: FeatureFileOptions) -> bool:
    """Features from a sliding window start late by `offset`, and end early by as much."""
    rate = _get_rate(options)
    start = 0.0 if options.offset is None else options.offset - 0.5 / rate
    tolerance = max(1 / rate, _get_tolerance(options.duration)) + 0.01
    excess = row_count / rate - options.duration
    return min(0, -2 * start) - tolerance <= excess <= max(0, -2 * start) + tolerance


def _check_length(row_count: int, options: FeatureFileOptions) -> None:
    if not _fits_duration(row_count, options):
        rate = _get_rate(options)
        raise InputError(
            f"The features' length does not fit: {row_count} rows at rate={rate:g} span "
            f"{row_count / rate:g} s, but the stimulus lasts {options.duration:g} s, which is "
            f"{count_samples(options.duration, rate)} rows. Check `rate` and `video`."
        )


def _check_finite(values: Array) -> None:
    batch_size = max(1, BLOCK_ELEMENT_COUNT // values.shape[1])
    for start in range(0, len(values), batch_size):
        with np.errstate(over="ignore"):
            is_finite = np.isfinite(values[start : start + batch_size].astype(np.float32))
        if not is_finite.all():
            row, column = np.unravel_index(is_finite.argmin(), is_finite.shape)
            value = f"{values[start + row, column]:g}".replace("nan", "NaN")
            raise InputError(
                f"The features have {value} at row {start + row}, column {column}, counted from 0; "
                "expected finite float32 values."
            )


def _check_size(layout: FeatureLayout, options: FeatureFileOptions) -> None:
    row_count = count_samples(options.duration, layout.rate)
    if row_count * layout.column_count > MAX_VALUE_COUNT:
        raise InputError(
            f"The features have {row_count:,} rows of {layout.column_count:,} columns at "
            f"rate={layout.rate:g}; the limit is {MAX_VALUE_COUNT:,} values."
        )
