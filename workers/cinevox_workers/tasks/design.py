"""Worker task of `design` jobs."""

from cinevox_science.analyses.design import build_run_design, build_training_design
from cinevox_services.schemas.analyses.design import DesignParameters, DesignSummary
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.inputs import load_recordings
from cinevox_workers.repositories.models import (
    format_network_titles,
    load_model,
    load_model_features,
)


def run_task(context: TaskContext) -> TaskOutput:
    parameters = DesignParameters.parse_stored(context.parameters)
    stored, span = context.get_result(ModelResult, parameters.model), parameters.recording
    model = load_model(context, stored, has_responses=span is None)
    create_sink = context.staged_objects.create_writer
    progress = context.start_stage("building the design matrix")
    if span:
        (recording,) = load_recordings(context, [span])
        features = load_model_features(context, stored.parameters)
        alignment = load_alignment(context, parameters.alignment)
        design = build_run_design(model, features, recording, alignment, create_sink, progress)
        scope = f"a run of {recording.subject}"
    else:
        design = build_training_design(model, create_sink, progress)
        scope = f"the training runs of {model.subject or 'the common space'}"
    summary = DesignSummary.from_attributes(
        design,
        model=model.id,
        recording=span and span.recording,
        volumes=len(design.design),
        columns=len(design.band),
        voxels=design.weights.shape[1],
        hrf_peak=model.hrf_peak,
    )
    networks = format_network_titles(context, stored.parameters)
    return TaskOutput(f"Design of {scope}, {networks}", summary, design)
