"""Base classes of requests, job parameters and stored results."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    create_model,
    model_validator,
)

from cinevox_services.schemas.enums import UPLOADED_PREFIX, JobKind

Json = dict[str, Any]
Id = Annotated[str, StringConstraints(min_length=1, max_length=100)]
Name = Annotated[
    str,
    StringConstraints(
        strip_whitespace=True, min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$"
    ),
]
RepetitionTime = Annotated[float, Field(ge=0.05, le=30, description="Seconds between volumes.")]
Seconds = Annotated[float, Field(ge=0, le=1e6)]


@dataclass(frozen=True)
class PreviousDefault:
    """The value that reproduces the behavior of releases that did not have a field.

    Declare a new field as `Field(default, exclude_if=PreviousDefault(value))`. Stored parameters
    that lack the field then parse as `value`, and `value` is excluded from job keys, so that
    existing jobs keep their keys.
    """

    value: Any

    def __call__(self, value: Any) -> bool:
        return bool(value == self.value)


class Schema(BaseModel):
    """Summaries and details derive from this directly. They store NaN as null."""

    model_config = ConfigDict(
        extra="forbid", defer_build=True, validate_by_name=True, serialize_by_alias=True
    )

    @classmethod
    def from_attributes(cls, source: object, **fields: Any) -> Self:
        """Build from `fields`, and take the others from `source`'s attributes of the same name."""
        names = (name for name in cls.model_fields if name not in fields and hasattr(source, name))
        return cls(**{name: getattr(source, name) for name in names}, **fields)

    @classmethod
    def parse_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Parse stored JSON with the defaults of its time. Unknown keys are ignored."""
        return cls.model_validate(stored, extra="ignore", context="stored")

    @model_validator(mode="before")
    @classmethod
    def _apply_previous_defaults(cls, fields: Any, info: ValidationInfo) -> Any:
        if info.context != "stored" or not isinstance(fields, Mapping):
            return fields
        defaults = {
            name: field.exclude_if.value
            for name, field in cls.model_fields.items()
            if isinstance(field.exclude_if, PreviousDefault)
        }
        return {**defaults, **fields}


OPTIONAL_KEY: Any = Field(default=None, exclude_if=PreviousDefault(None))
"""The default of a field whose key is stored only if it has a value."""


class RequestModel(Schema):
    """A request's body. Job parameters subclass it, with the values that planning resolved."""

    model_config = ConfigDict(allow_inf_nan=False)


class ModelReference(Schema):
    """A model or a cross-validation that a result derives from."""

    id: str
    kind: str
    title: str
    label: str = Field(description="The model's name or options, without its subject.")
    subject: str | None
    side: Literal["a", "b"] | None = Field(default=None, description="In a comparison.")


class Naming(Schema):
    """The parts of a result's title, which `cinevox_services.naming` derives.

    Attributes:
        task_title: The title that the result was created with.
        prefix: `task_title` without the networks at its end, if it has them.
        label: Of the result's models.
        stem, qualifier: The title is `stem`, then any `qualifier` in parentheses.
        is_fixed: The result predates `Naming`, and `stem` is its original title.
    """

    task_title: str
    prefix: str | None = None
    label: str = ""
    stem: str
    qualifier: str = ""
    is_fixed: bool = False
    subject: str | None = None
    models: list[ModelReference] = []


def get_subject(naming: Json | None) -> str | None:
    return Naming.parse_stored(naming).subject if naming else None


def get_models(naming: Json | None) -> list[ModelReference]:
    return Naming.parse_stored(naming).models if naming else []


def is_read_only(result_id: str, details: Json) -> bool:
    """Whether the result is a built-in or uploaded feature space, which is named by its id."""
    return bool(details.get("built_in")) or result_id.startswith(UPLOADED_PREFIX)


class StoredResult(Schema):
    """A row of the results table. Subclasses narrow `parameters`, `summary` and `details`."""

    kind: ClassVar[JobKind]

    id: str
    title: str
    name: str | None = None
    naming: Json | None = None
    digest: str | None
    parameters: Any
    summary: Any
    details: Any
    geometry: Json | None
    arrays: dict[str, Json]
    regions: list[Json]
    notes: list[str]
    provenance: Json

    @property
    def subject(self) -> str | None:
        return get_subject(self.naming)

    @property
    def models(self) -> list[ModelReference]:
        return get_models(self.naming)

    @classmethod
    def from_row(cls, row: Any) -> Self:
        derived = {
            "parameters": row.provenance.get("parameters"),
            "geometry": row.details.get("geometry"),
        }
        columns = {name: getattr(row, name) for name in cls.model_fields if name not in derived}
        return cls.parse_stored(columns | derived)


@dataclass(frozen=True)
class AnalysisSpec:
    """`name` is the command and the client's method; `label` is the page's button."""

    name: str
    route: str
    label: str
    request_type: type[RequestModel]

    @cached_property
    def body_type(self) -> type[RequestModel]:
        """`request_type` with the field `name`, which is excluded from the job's parameters."""
        description = "The result's title. It does not affect the computation."
        return create_model(
            self.request_type.__name__,
            __base__=self.request_type,
            __module__=self.request_type.__module__,
            __doc__=self.request_type.__doc__,
            name=(Name | None, Field(default=None, exclude=True, description=description)),
        )
