"""The axes of a result's arrays, where they are not time by the voxels of the result's space."""

from typing import Self

from cinevox_services.schemas.base import Json, Schema


class ArrayAxes(Schema):
    """A value of `details["axes"]`, whose keys are array names.

    Attributes:
        rows, columns: The labels of the first and the last axis.
        has_voxels: Whether the last axis is voxels.
        geometry: Those voxels, if they are not the result's.
    """

    rows: list[str] | None = None
    columns: list[str] | None = None
    has_voxels: bool = True
    geometry: Json | None = None

    @classmethod
    def from_details(cls, details: Json, array_name: str) -> Self:
        """Return the axes of an array, with `geometry` set if its last axis has one."""
        axes = cls.parse_stored(details.get("axes", {}).get(array_name, {}))
        axes.geometry = axes.geometry or (details.get("geometry") if axes.has_voxels else None)
        return axes
