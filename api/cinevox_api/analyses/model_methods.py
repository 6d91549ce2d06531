"""The methods text of a fit, for `model` and `cross_validation` results."""

from collections.abc import Iterator, Sequence

from sqlalchemy import select

from cinevox_api.analyses.basis import describe_reduction
from cinevox_api.analyses.features import describe_extraction
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.reporting.formatting import join_words
from cinevox_science.features.spec import SMOOTHING_TIME_CONSTANTS
from cinevox_services.db.models import Reference, Result
from cinevox_services.schemas.analyses.basis import BasisResult
from cinevox_services.schemas.analyses.model import ModelParameters, ModelResult
from cinevox_services.schemas.enums import JobKind

CONVOLVED_METHODS = (
    "Components were taken as convolved already, and interpolated at each volume's time."
)


def describe_methods(inputs: InputResolver, result: ModelResult) -> Iterator[str]:
    parameters, summary, details = result.parameters, result.summary, result.details
    bases = [inputs.get_result(BasisResult, id) for id in details.bases]
    for basis in bases:
        yield describe_extraction(inputs, basis.parameters, basis.provenance["pretrained"])
    yield from describe_reductions(inputs, parameters)
    for basis in bases:
        yield from basis.notes
    yield (
        f"That gave {summary.components:,} components from {summary.training_seconds:,g} s of "
        "training stimuli."
    )
    yield from _describe_hemodynamics(inputs, result)
    yield describe_preprocessing(parameters)
    if summary.runs_with_confounds:
        quantifier = "all" if summary.runs_with_confounds == summary.recordings else "some"
        yield f"Confounds were regressed out of {quantifier} training runs and their regressors."
    if parameters.alignment:
        mean = "mean " * (len(summary.subjects) > 1)
        yield (
            f"The model was fitted to the {mean}responses of {join_words(summary.subjects)} in the "
            "common space."
        )
    yield from describe_fit(
        parameters, f"{details.fold_count}-fold", details.gap_seconds, details.time_constants
    )
    if pooled := summary.pooled_subjects:
        names = join_words(pooled) if len(pooled) <= 3 else f"{len(pooled)} other subjects"
        yield f"The subject was pooled with {names}."


def describe_reductions(inputs: InputResolver, parameters: ModelParameters) -> Iterator[str]:
    for space in parameters.spaces.values():
        yield describe_reduction(
            inputs, space, parameters.variance, parameters.scaling, parameters.per_layer
        )


def describe_preprocessing(parameters: ModelParameters, unit: str = "run") -> str:
    drift = "Polynomial drift was removed, voxels" if parameters.detrend else "Voxels"
    return f"{drift} were z-scored within each {unit}, and any repeats were averaged."


def describe_delays(delays: Sequence[float], averaging: str) -> str:
    seconds = join_words(f"{delay:g}" for delay in delays)
    noun = "delays" if len(delays) > 1 else "a delay"
    return f"Components entered at {noun} of {seconds} s{averaging}."


def describe_fit(
    parameters: ModelParameters,
    folds: str,
    gap_seconds: float | None,
    time_constants: Sequence[float] = SMOOTHING_TIME_CONSTANTS,
) -> Iterator[str]:
    """Describe the regression. `folds` qualifies "cross-validation"."""
    unit = "dimension of the common space" if parameters.alignment else "voxel"
    has_bands = bool(parameters.features) and not parameters.per_layer
    if parameters.ridge == "banded":
        method = "banded ridge regression, with one penalty per feature space"
        yield (
            f"Each {unit} was fitted by {method if has_bands else 'ridge regression'}. Its weights "
            f"were averaged over candidate penalties by their errors in {folds} cross-validation, "
            f"under a prior fitted to a sample of {unit.split()[0]}s."
        )
    else:
        yield (
            f"Each {unit} was fitted by ridge regression, with its own penalty chosen by {folds} "
            "cross-validation."
        )
    if gap_seconds:
        yield (
            f"Where such a fold split a run, it excluded the training volumes within up to "
            f"{gap_seconds:g} s of its test volumes, and refitted the nuisance regressors on the "
            "rest."
        )
    if parameters.per_layer:
        yield (
            f"Each layer was fitted alone, and each {unit} took the one that cross-validated best."
        )
    elif has_bands:
        penalty = ", and their components shared one penalty" * (parameters.ridge != "banded")
        yield f"The feature spaces were reduced separately{penalty}."
    if parameters.smoothing:
        yield (
            "Components were smoothed by causal exponential filters with time constants of "
            f"{join_words(f'{tau:g}' for tau in time_constants)} s, and each {unit} took the one "
            "that cross-validated best."
        )
    if parameters.pool:
        yield (
            "A second model was fitted to the mean responses of a pool of other subjects, whose "
            f"videos counted as training video. Each {unit} mixed the two models by their "
            "cross-validated errors on the subject's training data."
        )
        if parameters.alignment:
            yield "Volumes that the alignment used were excluded from those errors where possible."


def _describe_hemodynamics(inputs: InputResolver, result: ModelResult) -> Iterator[str]:
    parameters, summary = result.parameters, result.summary
    if parameters.delays:
        window_seconds = result.details.hemodynamics.window_seconds
        averaging = f", each averaged over {window_seconds:g} s" * (window_seconds > 1)
        yield describe_delays(parameters.delays, averaging)
        return
    if parameters.hemodynamics == "none":
        yield CONVOLVED_METHODS
        return
    prefix = "Components were convolved with"
    peak = f"{summary.hrf_peak:g} s"
    if parameters.hemodynamics == "canonical":
        yield f"{prefix} the canonical double-gamma hemodynamic response, peaking at {peak}."
        return
    yield f"{prefix} a double-gamma hemodynamic response."
    if not summary.hrf_peak_scores:
        if not _has_searched_counterpart(inputs, result):
            yield f"Its peak was given as {peak}, with no search in this model."
            return
        yield (
            "Its peak was not searched in this model, but given as the one that cross-validation "
            "had selected for another model on the same training recordings."
        )
    elif (level := result.details.peak_significance_level) is None:
        yield "Its peak was chosen by cross-validation."
    else:
        peaks = sorted(map(float, summary.hrf_peak_scores))
        yield (
            f"Its peak moved from the canonical 5 s toward the best of {peaks[0]:g} to "
            f"{peaks[-1]:g} s only while it cross-validated significantly worse than that peak "
            f"(one-sided corrected t test across folds, p < {level:g}, on explained variance "
            "weighted toward responsive voxels)."
        )
    yield f"The response peaked at {peak}."


def _has_searched_counterpart(inputs: InputResolver, result: ModelResult) -> bool:
    """Whether an earlier model's search on the same recordings selected the peak that `result` was
    given. A study passes its first model's peak on to the others in this way."""
    recordings = result.parameters.recordings
    dependent_ids = select(Reference.dependent_id).filter_by(input_id=recordings[0].recording)
    created_at = select(Result.created_at).filter_by(id=result.id).scalar_subquery()
    query = select(Result.id).where(
        Result.id.in_(dependent_ids), Result.kind == JobKind.MODEL, Result.created_at < created_at
    )
    models = (inputs.get_result(ModelResult, id) for id in inputs.session.scalars(query).all())
    return any(
        model.summary.hrf_peak_scores
        and model.summary.hrf_peak == result.summary.hrf_peak
        and model.parameters.recordings == recordings
        for model in models
    )
