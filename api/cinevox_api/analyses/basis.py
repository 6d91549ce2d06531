"""Job planning, methods text and figures of `basis` results."""

from collections.abc import Sequence

from cinevox_api.analyses.features import get_space_rate, plan_extractions
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.network import format_network_name
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.reporting.formatting import format_percent
from cinevox_science.features.layout import MAX_UNREDUCED_UNIT_COUNT
from cinevox_science.features.spec import DEFAULT_FRAME_SIZE
from cinevox_science.timing.recordings import RecordingInfo, list_training_rows, list_videos
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.basis import BasisParameters, BasisResult
from cinevox_services.schemas.analyses.model import ModelRequest
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.enums import UPLOADED_PREFIX, JobKind
from cinevox_services.schemas.options import ExtractionOptions

_FULL_ROTATION = "rotated to their principal components, all of which were kept"


def plan_basis(
    inputs: InputResolver,
    request: ModelRequest,
    recordings: Sequence[RecordingInfo],
    space: ExtractionOptions,
    layer: str | None = None,
) -> JobSpec:
    """Plan the PCA of all layers, or of `layer`. Equal training videos give one job."""
    rate = get_space_rate(inputs, space)
    rows = list_training_rows(recordings, rate, inputs.settings.max_training_seconds)
    videos, row_count = list_videos(recordings), sum(stop - start for _, start, stop in rows)
    parameters = BasisParameters.from_attributes(
        space,
        videos=videos,
        training_rows=rows,
        variance=request.variance,
        scaling=request.scaling,
        layer=layer,
    )
    cost_factor = ((space.frame_size or 32) / DEFAULT_FRAME_SIZE) ** 2 / (4 if layer else 1)
    return JobSpec(
        JobKind.BASIS,
        "Reducing the features",
        parameters.model_dump(),
        0.2 + (row_count / 100 + row_count**2 / 3e5) * cost_factor,
        [*videos, space.network],
        plan_extractions(inputs, [space], videos),
    )


def describe_reduction(
    inputs: InputResolver,
    space: ExtractionOptions,
    variance: float,
    scaling: str,
    is_per_layer: bool,
) -> str:
    """Return the methods sentence on the scaling and the PCA of `space`."""
    percent = format_percent(variance)
    if space.uploaded is None:
        subject = f"The features of {format_network_name(inputs, space.network)} were"
        if inputs.get_result(NetworkResult, space.network).summary.retains_all_components:
            scaled = "scaled to unit total variance and " * (scaling == "layer")
            return f"{subject} {scaled}{_FULL_ROTATION}."
        scaled = "scaled to a total variance of 1 in each layer, and " * (scaling == "layer")
        stages = "alone" if is_per_layer else "and then across layers"
        return (
            f"{subject} {scaled}reduced by PCA within each layer {stages}, keeping "
            f"{percent} of the variance{'' if is_per_layer else ' at each stage'}."
        )
    scaled = (
        "scaled to a variance of (mean absolute deviation / standard deviation)² / 4, or of one "
        "over their number if that was larger, and "
    )
    if space.uploaded.column_count <= 4:
        scaled = "scaled to equal variance and "
    reduction = f"reduced by PCA, keeping {percent} of the variance"
    if space.uploaded.column_count <= MAX_UNREDUCED_UNIT_COUNT:
        reduction = _FULL_ROTATION
    name = space.network.removeprefix(UPLOADED_PREFIX)
    return f"The columns of {name} were {scaled * (scaling == 'layer')}{reduction}."


# The model's methods text describes the PCA.
HANDLER = AnalysisHandler(BasisResult, None, lambda inputs, result: ())
