"""Worker task of `model` jobs."""

import numpy as np

from cinevox_science.analyses.model import fit_model, list_hrf_candidates
from cinevox_science.encoding.isolation import GAP_SECONDS
from cinevox_science.encoding.peak_selection import SIGNIFICANCE_LEVEL
from cinevox_science.timing.folds import FOLD_COUNT
from cinevox_services.schemas.analyses.basis import BasisResult
from cinevox_services.schemas.analyses.model import (
    ModelDetails,
    ModelParameters,
    ModelSummary,
    StoredHemodynamics,
)
from cinevox_services.schemas.options import ExtractionOptions
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.features import load_reduction
from cinevox_workers.repositories.inputs import load_recordings
from cinevox_workers.repositories.models import format_network_titles, store_mixture


def run_task(context: TaskContext) -> TaskOutput:
    parameters = ModelParameters.parse_stored(context.parameters)
    dependencies = context.list_dependencies(BasisResult)
    bases = {
        name: basis
        for name, key in parameters.reductions.items()
        for basis in dependencies
        if (ExtractionOptions.from_attributes(basis.parameters), basis.parameters.layer) == key
    }
    recordings = load_recordings(context, parameters.recordings)
    model = fit_model(
        {name: load_reduction(context, bases[name]) for name in parameters.reductions},
        recordings,
        list_hrf_candidates(parameters.hemodynamics, parameters.hrf_peak, parameters.delays),
        combination="best" if parameters.per_layer else "joint",
        detrend=parameters.detrend,
        smoothing=parameters.smoothing,
        ridge=parameters.ridge,
        pool=load_recordings(context, parameters.pool or ()),
        space_labels=parameters.reduction_labels,
        alignment=load_alignment(context, parameters.alignment),
        create_sink=context.staged_objects.create_writer,
        progress=context.start_stage("fitting voxels"),
    )
    runs = {recording.run.name: recording.run for recording in recordings}.values()
    layer_components = {
        name if parameters.per_layer else f"{name}/{layer}".removeprefix("/"): count
        for name, reduction in model.reductions.items()
        for layer, count in reduction.layer_components.items()
    }
    summary = ModelSummary.from_attributes(
        model,
        subjects=sorted({recording.subject for recording in recordings}),
        pooled_subjects=model.pooled_subjects or None,
        median_pool_weight=None if model.pool_weight is None else np.nanmedian(model.pool_weight),
        network=parameters.network,
        features=list(parameters.spaces) if parameters.features else None,
        layers=list(layer_components),
        layer_components=layer_components,
        training_seconds=dependencies[0].summary.training_seconds,
        hemodynamics=parameters.hemodynamics,
        recordings=len(runs),
        runs_with_confounds=sum(run.confounds is not None for run in runs),
        voxels=len(model.alpha),
        voxels_left_out=np.isnan(model.alpha).sum(),
        median_cv_r=np.nanmedian(model.cv_r),
    )
    weights = model.layer_weights if model.weights is None else [model.weights]
    details = ModelDetails(
        bases=[basis.id for basis in bases.values()],
        weights=[*map(context.store_array, weights)],
        hemodynamics=StoredHemodynamics.from_attributes(model.hemodynamics),
        time_constants=model.time_constants,
        fold_count=FOLD_COUNT,
        gap_seconds=GAP_SECONDS,
        peak_significance_level=SIGNIFICANCE_LEVEL,
        mixture=store_mixture(context, model.mixture),
        pool_mixture=store_mixture(context, model.pool_mixture),
    )
    networks = format_network_titles(context, parameters)
    title = f"Model of {model.subject or 'the common space'}, {networks}"
    title += ", layer by layer" if parameters.per_layer else ""
    title += ", smoothed" if parameters.smoothing else ""
    title += ", pooled" if parameters.pool else ""
    return TaskOutput(title, summary, model, details, retained_result_ids=details.bases)
