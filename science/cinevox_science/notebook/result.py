"""The notebook methods that the client's and the library's results share."""

import io
from os import PathLike
from pathlib import Path
from typing import Any

from cinevox_science.notebook.axes import ResultView
from cinevox_science.notebook.conversion import build_dataset, build_frame, import_optional
from cinevox_science.notebook.display import format_html


class PngImage(bytes):
    """The bytes of a PNG file, which a notebook displays."""

    def _repr_png_(self) -> bytes:
        return bytes(self)

    def __repr__(self) -> str:
        return f"<PNG image of {len(self):,} bytes>"

    def save(self, path: str | PathLike[str]) -> None:
        Path(path).write_bytes(self)


class NotebookResult:
    def _build_view(self) -> ResultView:
        raise NotImplementedError

    def _plot_array(self, name: str) -> PngImage:
        """Plot by index, since the labels need not be ordered numbers."""
        array = self.to_xarray(name)[name]
        figure = import_optional("matplotlib.figure").Figure(layout="constrained")
        array.drop_vars(list(array.coords)).plot(ax=(axes := figure.add_subplot()))
        axes.set_xlabel(f"{array.dims[-1]} (index)")
        if array.ndim == 2:
            axes.set_ylabel(f"{array.dims[0]} (index)")
        figure.savefig(buffer := io.BytesIO(), format="png")
        return PngImage(buffer.getvalue())

    def _repr_html_(self) -> str:
        return format_html(self._build_view())

    def to_xarray(self, *names: str) -> Any:
        """Return an `xarray.Dataset` of the arrays `names`, by default all. Times are in seconds,
        and voxels have their positions as coordinates."""
        return build_dataset(self._build_view(), names)

    def to_pandas(self, name: str | None = None) -> Any:
        """Return the array or the table `name`, such as "regions", as a Series or a DataFrame.

        By default it has one row per voxel, with its position and all maps. A result without maps
        gives its main array, or else its summary.
        """
        return build_frame(self._build_view(), name)
