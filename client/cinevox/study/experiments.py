"""The `[experiments.NAME]` tables of a study file."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, ValidationInfo, model_validator

from cinevox.client import Client
from cinevox.connection import Json
from cinevox.stimuli import list_sets
from cinevox_services.schemas.analyses.prediction import ContrastRequest
from cinevox_services.schemas.base import Name, RequestModel


def _resolve_existing_path(path: Path, info: ValidationInfo) -> Path:
    if not (path := Path((info.context or {})["study_directory"], path.expanduser())).exists():
        raise ValueError(f"there is no file or directory {path}")
    return path


_ExistingPath = Annotated[Path, AfterValidator(_resolve_existing_path)]


class ExperimentSection(RequestModel):
    """The fields of `/predict`, with paths in place of ids. `models` are all by default."""

    stimuli: list[_ExistingPath] | None = None
    sets: dict[Name, list[_ExistingPath]] | None = None
    contrasts: list[ContrastRequest] | None = None
    duration: float | None = None
    models: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_paths(cls, fields: Json, info: ValidationInfo) -> Json:
        """A path stands for a list of one, and a directory of `sets` for its subdirectories."""
        fields = dict(fields)
        if isinstance(sets := fields.get("sets"), str):
            directory = _resolve_existing_path(Path(sets), info).resolve()
            sets = {label: str(directory / label) for label in list_sets(directory)}
        if isinstance(sets, dict):
            fields["sets"] = {k: [v] if isinstance(v, str) else v for k, v in sets.items()}
        if isinstance(fields.get("stimuli"), str):
            fields["stimuli"] = [fields["stimuli"]]
        return fields

    @model_validator(mode="after")
    def _require_stimuli(self) -> Self:
        if not (self.stimuli or self.sets):
            raise ValueError("expected `stimuli` or `sets`")
        return self

    def upload_stimuli(self, client: Client) -> Json:
        """Return the request's fields."""
        fields = self.model_dump(include={"contrasts", "duration"})
        sets = {label: client.upload_videos(paths) for label, paths in (self.sets or {}).items()}
        stimuli = client.upload_videos(self.stimuli or ())
        return fields | {"stimuli": stimuli or None, "sets": sets or None}
