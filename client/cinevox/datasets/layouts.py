"""Dispatch to the importer of a layout."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

from cinevox.datasets.dataset import Dataset
from cinevox.errors import Refused
from cinevox_science.errors import InputError

_LAYOUTS = ("bids", "purdue", "vim2", "actions")


def read_dataset(layout: str, directory: Path, **options: Any) -> Dataset:
    """`layout` is `bids`, `purdue`, `vim2` or `actions`. Nothing is uploaded."""
    if layout not in _LAYOUTS:
        raise Refused(f"`layout` is {layout!r}; expected one of {', '.join(_LAYOUTS)}.")
    try:
        read_directory = import_module(f"cinevox.datasets.{layout}").read_directory
    except ModuleNotFoundError as error:
        if layout != "vim2":
            raise
        message = f"The vim2 importer requires the {error.name!r} package of cinevox-client[vim2]."
        raise Refused(message) from error
    options = {name: value for name, value in options.items() if value is not None}
    if unknown_options := options.keys() - inspect.signature(read_directory).parameters.keys():
        raise Refused(f"`{min(unknown_options)}` is not an option of the {layout} layout.")
    if not directory.is_dir():
        raise Refused(f"{directory} is not a directory.")
    try:
        dataset: Dataset = read_directory(directory, **options)
    except InputError as error:
        raise Refused(str(error)) from error
    dataset.check_files()
    return dataset
