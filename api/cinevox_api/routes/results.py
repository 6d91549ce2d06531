"""Listing, retrieval and deletion of results."""

from typing import Any, Self

import numpy as np
from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, computed_field, field_validator, model_validator

from cinevox_api.analyses.conclusion import Conclusion, describe_comparison
from cinevox_api.resources import PageQuery, ResponseModel, add_collection
from cinevox_api.routes import downloads
from cinevox_api.routes.figures import list_figure_names
from cinevox_services.db.models import Result
from cinevox_services.schemas.analyses.comparison import ComparisonSummary
from cinevox_services.schemas.axes import ArrayAxes
from cinevox_services.schemas.base import ModelReference, get_models, get_subject, is_read_only
from cinevox_services.schemas.enums import JobKind

router = APIRouter(tags=["results"])


class ArrayInfo(BaseModel):
    shape: list[int]
    dtype: str
    formats: list[str] = []
    hemispheres: list[str] = Field(default=[], description="Those that `format=gifti` accepts.")
    rows: list[str] | None = Field(default=None, description="Labels of the first axis.")
    columns: list[str] | None = Field(default=None, description="Labels of the last axis.")

    @field_validator("dtype")
    @classmethod
    def _convert_to_download_dtype(cls, stored_dtype: str) -> str:
        return downloads.get_download_dtype(np.dtype(stored_dtype)).name


class ResultResponse(ResponseModel):
    kind: str = Field(examples=list(JobKind))
    title: str = Field(description="`name`, or a default. Distinct from those of other results.")
    name: str | None
    size_bytes: int
    summary: dict[str, Any]
    arrays: dict[str, ArrayInfo]
    regions: list[dict[str, Any]]
    notes: list[str]
    provenance: dict[str, Any]
    details: dict[str, Any] = Field(exclude=True)
    naming: dict[str, Any] | None = Field(exclude=True)

    @model_validator(mode="after")
    def _describe_arrays(self) -> Self:
        for name, array in self.arrays.items():
            axes = ArrayAxes.from_details(self.details, name)
            array.rows = axes.rows or downloads.get_summary_labels(self.summary, name)
            array.columns = axes.columns
            array.formats = downloads.list_download_formats(self.details, name)
            array.hemispheres = downloads.list_hemispheres(axes.geometry)
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def subject(self) -> str | None:
        return get_subject(self.naming)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def read_only(self) -> bool:
        """Whether this is a feature space, which cannot be renamed or deleted."""
        return is_read_only(self.id, self.details)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def models(self) -> list[ModelReference]:
        """The models or cross-validations that the result derives from. A model lists itself."""
        return get_models(self.naming)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def conclusion(self) -> Conclusion | None:
        """The outcome of a comparison."""
        if self.kind != JobKind.COMPARISON:
            return None
        summary = ComparisonSummary.parse_stored(self.summary)
        return describe_comparison(summary, self.regions, self.models)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def space(self) -> dict[str, Any] | None:
        """The voxel space of the arrays' last axis, or None if that axis is not voxels."""
        return self.details["geometry"]["space"] if "geometry" in self.details else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def figures(self) -> list[str]:
        shapes = {name: array.shape for name, array in self.arrays.items()}
        return list_figure_names(self.kind, shapes, self.regions, self.details)


class ResultPageQuery(PageQuery):
    kind: str | None = Query(None, pattern="^[a-z_]+$", description="Such as `evaluation`.")


router.include_router(downloads.router)
add_collection(router, "/results", Result, ResultResponse, filters=ResultPageQuery)
add_collection(router, "/features", Result, ResultResponse, kind=JobKind.FEATURES)
add_collection(router, "/models", Result, ResultResponse, kind=JobKind.MODEL)
add_collection(router, "/alignments", Result, ResultResponse, kind=JobKind.ALIGNMENT)
