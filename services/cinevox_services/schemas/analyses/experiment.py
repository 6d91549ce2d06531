"""Parameter and result models of `experiment` jobs, which `/predict` requests with `stimuli`."""

from cinevox_services.schemas.axes import ArrayAxes
from cinevox_services.schemas.base import Schema, StoredResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ModelOptions, Precision, ResolvedRegions


class ExperimentParameters(ResolvedRegions, ModelOptions):
    """
    Attributes:
        stimuli: The id of each row.
        sets: Each label, with the indices of its rows.
        duration: That of the still images in seconds, if there are any.
        uploads: For each space's label, the feature upload or the transcript of each stimulus.
        absent_stimuli: For each space's label, the stimuli that lack the part that it reads.
        precision: `fast` if any space's is.
    """

    subject: str | None
    stimuli: list[str]
    sets: list[tuple[str, list[int]]]
    contrasts: list[dict[str, list[str]]]
    duration: float | None
    uploads: dict[str, dict[str, str]]
    absent_stimuli: dict[str, list[str]]
    precision: Precision


class ContrastSummary(Schema):
    """The last two fields count the voxels with q < 0.01 across stimuli; None without a test."""

    name: str
    a_stimuli: int
    b_stimuli: int
    predicted_a_larger: int | None
    predicted_b_larger: int | None


class ExperimentSummary(Schema):
    model: str
    subject: str | None
    pooled_subjects: list[str]
    alignment: str | None
    stimuli: int
    images: int
    duration: float | None
    voxels: int
    sets: list[str]
    contrasts: list[ContrastSummary]


class ExperimentDetails(Schema):
    axes: dict[str, ArrayAxes]
    max_post_stimulus_seconds: float


class ExperimentResult(StoredResult):
    kind = JobKind.EXPERIMENT
    parameters: ExperimentParameters
    summary: ExperimentSummary
    details: ExperimentDetails


SPEC = None
