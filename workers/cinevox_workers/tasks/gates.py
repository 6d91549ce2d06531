"""Worker task of `gates` jobs."""

from cinevox_science.analyses.gates import record_gate_memory
from cinevox_services.schemas.analyses.gates import GatesDetails, GatesParameters, GatesSummary
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.features import load_extractor
from cinevox_workers.repositories.inputs import load_media


def run_task(context: TaskContext) -> TaskOutput:
    parameters = GatesParameters.parse_stored(context.parameters)
    progress = context.start_stage("recording the gates", 0, 0.95)
    extractor = load_extractor(context, parameters)
    videos = [load_media(context, id, parameters.features_version) for id in parameters.videos]
    create_sink = context.staged_objects.create_writer
    memory = record_gate_memory(extractor, videos, parameters.horizon, create_sink, progress)
    details = GatesDetails(
        accumulation={n: context.store_array(a) for n, a in memory.units.accumulation.items()},
        exponent={n: context.store_array(a) for n, a in memory.units.exponent.items()},
    )
    summary = GatesSummary.from_attributes(memory)
    return TaskOutput("Gates", summary, memory, details, extractor_provenance=extractor.provenance)
