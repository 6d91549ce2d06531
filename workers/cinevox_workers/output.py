"""What a task returns, and its conversion to a result row with provenance."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any

from sqlalchemy import select

from cinevox_science.analyses.result import AnalysisResult
from cinevox_science.arrays import Matrix
from cinevox_science.compute.device import get_device_name
from cinevox_science.features.extractor import ExtractorProvenance
from cinevox_services.db.models import (
    Atlas,
    FeatureUpload,
    Recording,
    Reference,
    Result,
    Transcript,
    Video,
    generate_id,
)
from cinevox_services.naming.notes import insert_video_names
from cinevox_services.schemas.base import Json, Schema
from cinevox_services.schemas.enums import JobKind
from cinevox_workers.context import TaskContext
from cinevox_workers.repositories.feature_uploads import list_replacement_notes
from cinevox_workers.repositories.inputs import store_space
from cinevox_workers.repositories.transcripts import list_transcript_notes

_LIBRARIES = ("cinevox", "av", "nibabel", "numpy", "pillow", "scipy", "torch")


@dataclass
class TaskOutput:
    """The stored result gets the notes, regions, space and arrays of `result`.

    Attributes:
        arrays: Replaces `result.arrays` if it is not None.
        retained_result_ids: Results, beyond the job's inputs, that this one requires.
        extractor_provenance: That of the extractor or network that the task ran.
    """

    title: str
    summary: Schema
    result: AnalysisResult = field(default_factory=AnalysisResult)
    details: Schema = field(default_factory=Schema)
    arrays: dict[str, Matrix] | None = None
    retained_result_ids: Sequence[str] = ()
    extractor_provenance: ExtractorProvenance = field(default_factory=ExtractorProvenance)
    digest: str | None = None

    def __post_init__(self) -> None:
        if not self.title:
            raise ValueError(f"A task must return a `title`; got {self.title!r}.")


def build_result_row(output: TaskOutput, context: TaskContext) -> Result:
    result, details = output.result, output.details.model_dump()
    if result.space:
        details["geometry"] = store_space(context, result.space)
    arrays = result.arrays if output.arrays is None else output.arrays
    with context.backend.database.begin_read() as session:
        notes = insert_video_names(session, result.notes)
    return Result(
        id=generate_id(context.kind),
        kind=context.kind,
        title=output.title,
        digest=output.digest,
        summary=_convert_to_json(output.summary.model_dump()),
        arrays={name: context.store_array(array) for name, array in arrays.items()},
        regions=_convert_to_json(result.regions),
        notes=[*notes, *list_replacement_notes(context), *list_transcript_notes(context)],
        details=_convert_to_json(details),
        provenance=_build_provenance(output.extractor_provenance, context),
    )


def _convert_to_json(value: Any) -> Any:
    """Convert NumPy scalars to Python's, and NaN to None."""
    text = json.dumps(value, default=lambda number: number.tolist())
    return json.loads(text, parse_constant=lambda _: None)


def _build_provenance(extractor: ExtractorProvenance, context: TaskContext) -> Json:
    input_ids = select(Reference.input_id).filter_by(dependent_id=context.attempt.job_id)
    with context.backend.database.begin_read() as session:
        results = [*session.scalars(select(Result).where(Result.id.in_(input_ids)))]
        inputs = {result.id: result.digest for result in results if result.digest}
        for table in (Video, Recording, Atlas, FeatureUpload, Transcript):
            query = select(table.id, table.sha256).where(table.id.in_(input_ids))
            inputs.update(session.execute(query).all())
    precisions, pretrained = set(extractor.precisions), {extractor.source}
    # An extraction awaits only predecessors, which do not affect its values.
    dependencies = [] if context.kind == JobKind.FEATURES else context.dependencies
    for source in (*results, *dependencies):
        # A network is identified by its weights; its training clips are in its own provenance.
        if source.kind != JobKind.NETWORK:
            inputs.update(source.provenance["inputs"])
            pretrained.update(source.provenance["pretrained"])
            precisions.update((source.provenance["precision"] or "").split(", "))
    return {
        "inputs": inputs,
        "pretrained": sorted(filter(None, pretrained)),
        "parameters": context.parameters,
        "versions": _get_versions(),
        "device": get_device_name(),
        "precision": ", ".join(sorted(filter(None, precisions))) or None,
    }


@cache
def _get_versions() -> Json:
    return {**{name: version(name) for name in _LIBRARIES}, "python": platform.python_version()}
