"""An analysis result, with its arrays, figures and report."""

import gzip
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import httpx
import numpy as np
from numpy.typing import NDArray

from cinevox.connection import Connection, Json, drop_none_values
from cinevox.errors import Refused
from cinevox_science.notebook.axes import ArrayInfo, ResultView
from cinevox_science.notebook.result import NotebookResult, PngImage

Hemisphere = Literal["left", "right"] | None
Format = Literal["native", "npy", "gifti", "csv", "png"]
Destination = str | os.PathLike[str]

_FORMATS: dict[str, Format] = {".npy": "npy", ".csv": "csv", ".png": "png", ".gii": "gifti"}


class Result(NotebookResult, dict[str, Any]):
    """The JSON of `GET /results/{id}`, with methods to download its arrays and figures."""

    def __init__(self, fields: Json, connection: Connection) -> None:
        super().__init__(fields)
        self._connection = connection
        self.id: str = fields["id"]
        self.summary: Json = fields["summary"]
        self.notes: list[str] = fields["notes"]
        self.regions: list[Json] = fields["regions"]

    def __repr__(self) -> str:
        notes = "".join(f"\n  {note}" for note in self.notes)
        return f"<Result {self.id}: {', '.join(self['arrays']) or 'no arrays'}>{notes}"

    def array(self, name: str, voxel: int | None = None) -> NDArray[Any]:
        """Download an array, or one `voxel` of it. Time is the first axis and voxels the last."""
        content, _ = self._get_bytes(f"arrays/{name}", voxel=voxel)
        return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))

    def image(self, name: str, hemisphere: Hemisphere = None) -> Any:
        """An array in the recording's geometry, as a nibabel NIfTI, CIFTI or GIFTI image."""
        import nibabel as nib

        if not self["space"] or self["space"]["kind"] == "array":
            raise Refused(f"{self.id} has no geometry; use `array`.")
        content, name = self._get_bytes(f"arrays/{name}", format="native", hemisphere=hemisphere)
        if name.endswith(".gii"):
            return nib.GiftiImage.from_bytes(content)
        if name.endswith(".nii"):
            return nib.Cifti2Image.from_bytes(content)
        content = gzip.decompress(content)
        return (nib.Nifti2Image if content[4:7] == b"n+2" else nib.Nifti1Image).from_bytes(content)

    def figure(self, name: str) -> bytes:
        """One of the result's `figures`, as PNG."""
        return self._get_bytes(f"figures/{name}")[0]

    def save_figure(self, name: str, to: Destination, **options: Any) -> Path:
        """Write a figure or a map as .png (300 dpi), .svg or .pdf, by the suffix of `to`.

        `options` are the parameters of `GET /results/{id}/figures/{name}`, such as `view`, `low`,
        `high` and `threshold`.
        """
        defaults: Json = {"format": Path(to).suffix.removeprefix(".") or "png", "dpi": 300}
        return self._save_file(f"figures/{name}", to, **defaults | options)

    def plot(self, name: str | None = None, **query: Any) -> PngImage:
        """Return a figure or an array as a PNG that a notebook displays; by default the main one.
        `query` has the options of its route, such as `threshold`, `row` or `voxel`."""
        if name is None:
            names = self._connection.get(f"/results/{self.id}/description")["main_figures"]
            name = next(iter([*names, *self["arrays"]]), None)
        if name is None:
            raise Refused(f"{self.id} has no figures or arrays.")
        array = self["arrays"].get(name)
        if name in self["figures"] or "row" in query or array is None:
            return PngImage(self._get_bytes(f"figures/{name}", **query)[0])
        if "png" in array["formats"]:
            return PngImage(self._get_bytes(f"arrays/{name}", format="png", **query)[0])
        return self._plot_array(name)

    def export(self, to: Destination = ".", description: str | None = None) -> Path:
        """Write a model as one .safetensors file, for `Client.import_model` or
        `EncodingModel.load`. `description` is added to its model card."""
        return self._save_file("export", to, collection="models", description=description)

    def save(
        self,
        name: str,
        to: Destination = ".",
        format: Format | None = None,
        hemisphere: Hemisphere = None,
        run: int | None = None,
    ) -> Path:
        """Write an array, a figure, or `regions` (the table), or a design's `arrays` (.npz). `to`
        is a directory, or a file whose suffix selects the format. The default is the recording's
        native format. `run` is the index of one test run of an evaluation's time series."""
        format = format or _FORMATS.get(Path(to).suffix)
        if name in self["arrays"]:
            format = format or ("native" if "native" in self["arrays"][name]["formats"] else "npy")
            if not (format == "png" and name in self["figures"]):
                query: Json = {"format": format, "hemisphere": hemisphere, "run": run}
                return self._save_file(f"arrays/{name}", to, **query)
        if name == "arrays" and self["kind"] == "design":
            return self._save_file("design", to)
        if name == "regions" and format != "png":
            return self._save_file("regions", to)
        if name in self["figures"]:
            return self._save_file(f"figures/{name}", to, f"{name}.png")
        names = ", ".join(dict.fromkeys([*self["arrays"], *self["figures"]]))
        raise Refused(f"{self.id} has no {name!r}; it has {names or 'no arrays'}.")

    def report(
        self,
        to: Destination = "report.html",
        also: Sequence[Result | str] = (),
        title: str | None = None,
        description: str | None = None,
    ) -> Path:
        """Write one HTML file with the figures and methods of this result and those in `also`."""
        result_ids = [other if isinstance(other, str) else other.id for other in also]
        query: Json = {"also": result_ids, "title": title, "description": description}
        return self._save_file("report", to, "report.html", **query)

    def _build_view(self) -> ResultView:
        arrays = {
            name: ArrayInfo(
                tuple(array["shape"]),
                bool(self["space"]) and "native" in array["formats"],
                array.get("rows"),
                array.get("columns"),
            )
            for name, array in self["arrays"].items()
        }
        return ResultView(
            kind=self["kind"],
            title=self["title"],
            summary={"id": self.id, **self.summary},
            notes=self.notes,
            regions=self.regions,
            arrays=arrays,
            load_array=self.array,
            load_voxel_coordinates=self._download_coordinates,
        )

    def _download_coordinates(self) -> dict[str, NDArray[Any]]:
        if not self["space"]:
            return {}
        with np.load(io.BytesIO(self._get_bytes("coordinates")[0])) as archive:
            return dict(archive)

    def _get_bytes(self, subpath: str, **query: Any) -> tuple[bytes, str]:
        route = f"/results/{self.id}/{quote(subpath)}"
        response = self._connection.request("GET", route, params=drop_none_values(query))
        return response.content, _parse_filename(response)

    def _save_file(
        self,
        subpath: str,
        to: Destination,
        name: str = "",
        collection: str = "results",
        **query: Any,
    ) -> Path:
        """`name` is the file name to use if the response has none."""
        route, path = f"/{collection}/{self.id}/{subpath}", Path(to).expanduser()
        query = drop_none_values(query)
        with self._connection.stream_response("GET", route, params=query) as response:
            name = _parse_filename(response) or name or f"{subpath.rpartition('/')[2]}.png"
            if path.is_dir() or not path.suffix:
                path /= name
            elif path.suffix != Path(name).suffix:
                raise Refused(f"{path.name} would be misnamed; expected the suffix of {name}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_name(f".{path.name}.part")
            try:
                with temporary_path.open("wb") as file:
                    file.writelines(response.iter_bytes())
                return temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)


def _parse_filename(response: httpx.Response) -> str:
    disposition = response.headers.get("content-disposition", "")
    return Path(disposition.partition("filename=")[2].strip('"')).name
