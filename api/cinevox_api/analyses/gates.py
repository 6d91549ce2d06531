"""Job planning, methods text and figures of `gates` results."""

from collections.abc import Sequence

from cinevox_api.analyses.features import estimate_network_cost
from cinevox_api.analyses.handler import AnalysisHandler
from cinevox_api.analyses.resolver import InputResolver
from cinevox_services.db.models import Video
from cinevox_services.jobs.submission import JobSpec
from cinevox_services.schemas.analyses.gates import GatesParameters, GatesResult
from cinevox_services.schemas.enums import JobKind, Queue
from cinevox_services.schemas.options import ExtractionOptions


def plan_gates(
    inputs: InputResolver, space: ExtractionOptions, videos: Sequence[Video], horizon: float
) -> JobSpec:
    """The job covers every unit, so it is independent of subject and threshold."""
    ids = [video.id for video in videos]
    parameters = GatesParameters.from_attributes(space, videos=ids, horizon=horizon).model_dump()
    cost = 1.3 * estimate_network_cost(inputs, space, sum(video.duration for video in videos))
    label, input_ids = "Recording the gates", [*ids, space.network]
    return JobSpec(JobKind.GATES, label, parameters, cost, input_ids, queue=Queue.NETWORK)


# The maps' methods text describes the gate statistics.
HANDLER = AnalysisHandler(GatesResult, None, lambda inputs, result: ())
