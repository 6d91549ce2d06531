"""Loading user-supplied features, as the server's upload does."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from warnings import warn

import numpy as np
import pandas as pd

from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.files import (
    FeatureFile,
    FeatureFileOptions,
    read_feature_array,
    read_feature_file,
)
from cinevox_science.features.layout import check_columns, merge_layouts
from cinevox_science.features.resampling import convert_layout

type FeatureInput = str | PathLike[str] | Array | pd.DataFrame


def load_features(
    files: Mapping[str, FeatureInput],
    durations: Mapping[str, float],
    rate: float | Mapping[str, float] | None = None,
    *,
    offset: float | None = None,
    variable: str | None = None,
    columns: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    like: FeatureSet | None = None,
) -> FeatureSet:
    """Read one feature space, with the formats, checks and resampling of the server's upload.

    Args:
        files: For each video's name, a path, a data frame or an array (rows, features). A table
            with the columns `onset` and `duration`, in seconds, is read as annotations.
        durations: Each video's duration in seconds.
        rate: Rows per second, for all videos or by name. Annotations need none.
        offset: The center of row 0 in seconds; 0.5 / `rate` by default.
        variable: The array's name in a .npz, HDF5 or MAT file.
        columns: The table's columns to use, or names for unnamed columns.
        categorical: Columns whose numbers are category codes.
        like: An earlier result, whose time grid and categories this one takes, so that a model
            that was fitted on it accepts this one.
    """
    if not files:
        raise InputError("`files` is empty; expected at least one video's features.")
    columns, categorical = ([n] if isinstance(n, str) else n for n in (columns, categorical))
    contents = {}
    for name, file in files.items():
        duration = durations.get(name, math.nan)
        file_rate = rate.get(name) if isinstance(rate, Mapping) else rate
        is_positive = 0 < duration < math.inf and (file_rate is None or 0 < file_rate < math.inf)
        if not (is_positive and math.isfinite(offset or 0)):
            raise InputError(
                f"{name!r} requires a positive entry in `durations`, a positive `rate` and a "
                f"finite `offset`; got {duration}, {file_rate} and {offset}."
            )
        options = FeatureFileOptions(duration, file_rate, offset, variable, columns, categorical)
        try:
            contents[name] = _read_input(file, options)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        for note in contents[name].notes:
            warn(f"{name}: {note}", stacklevel=2)
    layouts = {repr(name): content.layout for name, content in contents.items()}
    if like:
        check_columns({"`like`": like.layout, **layouts})
    layout = like.layout if like else merge_layouts(layouts)
    return FeatureSet(
        {n: convert_layout(c.values, c.layout, layout, durations[n]) for n, c in contents.items()},
        layout.rate,
        layout.offset,
        durations={name: durations[name] for name in files},
        columns=layout.columns,
        categorical=layout.categorical,
    )


def _read_input(file: FeatureInput, options: FeatureFileOptions) -> FeatureFile:
    if isinstance(file, str | PathLike):
        if not Path(file).is_file():
            raise InputError(f"There is no file {str(file)!r}.")
        return read_feature_file(Path(file), options)
    if not isinstance(file, pd.DataFrame):
        return read_feature_array(np.asarray(file), options)
    with TemporaryDirectory() as directory:
        file.to_csv(path := Path(directory, "table.csv"), index=False, na_rep="n/a")
        return read_feature_file(path, options)
