"""What every analysis returns."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cinevox_science.analyses.notebook import LibraryResult
from cinevox_science.analyses.validation import check_atlas_space
from cinevox_science.arrays import Matrix
from cinevox_science.errors import InputError
from cinevox_science.geometry.regions import Atlas, Region, locate_regions, resolve_groups
from cinevox_science.geometry.space import LEFT, RIGHT, Space
from cinevox_science.statistics.tables import Row

type Groups = Mapping[str, Sequence[str]] | None


@dataclass(frozen=True, kw_only=True, repr=False)
class AnalysisResult(LibraryResult):
    """Subclasses declare their arrays and summary values as fields, named as in the HTTP API.

    Attributes:
        notes: Caveats that apply to this result.
        regions: The region table, one mapping per row. Empty without an atlas.
        space: The positions of the voxels on the arrays' last axis, if they have voxels.
    """

    notes: list[str] = field(default_factory=list)
    regions: list[Row] = field(default_factory=list)
    space: Space | None = None

    @property
    def arrays(self) -> dict[str, Matrix]:
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "space"}
        return {name: value for name, value in values.items() if getattr(value, "shape", ())}

    def save_map(self, name: str, path: str | PathLike[str]) -> None:
        """Write the per-voxel array `name` in the format that the suffix of `path` names.

        The suffixes are .png, .csv and .npy; .nii.gz for a volume; .nii for CIFTI; and .L.func.gii
        or .R.func.gii for one hemisphere of a surface.
        """
        from cinevox_science.formats import export

        maps = {key: np.asarray(a) for key, a in self.arrays.items() if len(a.shape) == 1}
        if (space := self.space) is None or name not in maps:
            raise InputError(f"`name` is {name!r}; expected a per-voxel array of {list(maps)}.")
        values, rows = maps[name], export.RowAxis([name])
        writers: dict[str, Callable[[], Iterable[bytes]]] = {
            ".csv": lambda: export.encode_map_csv(values, space, name),
        }
        if space.kind == "volume":
            writers[".nii.gz"] = lambda: export.encode_gzipped_nifti([values], space, rows)
        elif space.kind != "array":
            writers[".nii"] = lambda: export.encode_cifti(values[None], space, rows)
        if LEFT in space.vertices:
            writers[".L.func.gii"] = lambda: export.encode_gifti([values], space, rows, LEFT)
        if RIGHT in space.vertices:
            writers[".R.func.gii"] = lambda: export.encode_gifti([values], space, rows, RIGHT)
        if str(path).endswith(".npy"):
            np.save(path, values)
        elif str(path).endswith(".png"):
            self.save_figure(name, path)
        elif suffix := next(filter(str(path).endswith, writers), None):
            Path(path).write_bytes(b"".join(writers[suffix]()))
        else:
            raise InputError(
                f"`path` is {path}; expected one of the suffixes {['.npy', '.png', *writers]}."
            )

    def save_figure(self, name: str, path: str | PathLike[str], **options: Any) -> None:
        """Draw the map `name` as .png (300 dpi), .svg or .pdf.

        `options` are `row`, `view`, `colormap`, `low`, `high`, `threshold`, `max_q`, `atlas`,
        `outlines`, `x`, `y`, `z` and `dpi`, as in the HTTP API.
        """
        from cinevox_science.figures.map_files import write_map_figure

        if self.space is None:
            raise InputError(f"A {type(self).__name__} has no voxels, so {name!r} is not a map.")
        summary = self._build_view().summary
        write_map_figure(Path(path), self.arrays, summary, self.space, name, **options)

    def __repr__(self) -> str:
        shapes = {name: array.shape for name, array in self.arrays.items()}
        return f"{type(self).__name__}(arrays={shapes}, notes={self.notes})"


def generate_result_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(4)}"


def find_regions(
    atlas: Atlas | None, groups: Groups, space: Space, sources: Sequence[Space] = ()
) -> list[Region]:
    """Locate the regions of `atlas` and their `groups` in `space`, the union of `sources`."""
    if atlas is None:
        if groups:
            raise InputError(f"`groups` requires an `atlas`; got {list(groups)} without one.")
        return []
    check_atlas_space(
        atlas.space.to_description(), [s.to_description() for s in sources or [space]]
    )
    return locate_regions(atlas, resolve_groups(atlas.regions, groups), space)
