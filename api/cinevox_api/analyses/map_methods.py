"""The methods text of `maps` results."""

from collections.abc import Iterator

from cinevox_api.analyses.cross_validation import get_evaluation
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.reporting.formatting import format_percent, join_words
from cinevox_services.schemas.analyses.maps import MapsResult
from cinevox_services.schemas.analyses.model import ModelResult

_MAP_NAMES = {
    "level": "level",
    "trw": "window",
    "ple": "power-law exponent",
    "timescale": "timescale",
}


def describe_methods(inputs: InputResolver, result: MapsResult) -> Iterator[str]:
    parameters = result.parameters
    model_id = get_evaluation(inputs, parameters.evaluation).summary.model
    model = inputs.get_result(ModelResult, model_id) if model_id else None
    selection = f"q < {parameters.q:g}" if parameters.min_r is None else f"r > {parameters.min_r:g}"
    yield f"Voxels with a held-out accuracy at {selection} were mapped."
    if parameters.method == "likelihood":
        yield (
            f"The marginal likelihood of {_describe_responses(result, model)} was computed for "
            "random linear combinations of the units of each layer and of mixtures of layers, with "
            "the voxel's own hemodynamic peak and autocorrelated noise. The voxel's level was the "
            "posterior median; intervals contain 90% of a posterior."
        )
    else:
        assert model is not None
        scaled = ", after multiplication by the square root of the layer's size"
        yield (
            "A voxel's contributing units were those with over "
            f"{format_percent(result.details.contribution_threshold)} of its largest absolute "
            f"weight{scaled * (model.parameters.scaling == 'layer')}, and its level was their mean "
            "layer."
        )
        if len(model.parameters.delays or ()) > 1:
            yield "The weights were first summed over the delays."
    yield from _describe_window(result)
    if "ple" in result.arrays:
        average = (
            "its posterior mean, given the median window"
            if parameters.method == "likelihood"
            else "its mean over the contributing units, weighted by their absolute weights"
        )
        yield (
            "A unit's power-law exponent was minus the log-log slope of its gate's Welch spectrum "
            f"on the test videos, within 0.02 to 1 Hz; a voxel's was {average}."
        )
    if parameters.timescale:
        yield _describe_timescale(result, model)
    yield from _describe_regions(result)
    covariates = "accuracy and with the comparison's Δz" if parameters.comparison else "accuracy"
    yield f"The maps' correlations with {covariates} are descriptive, and were not tested."


def _describe_responses(result: MapsResult, model: ModelResult | None) -> str:
    if model is None:
        return "all of the subject's responses"
    is_trained = result.summary.subject in model.summary.subjects
    return f"the subject's {'training' if is_trained else 'test'} responses"


def _describe_window(result: MapsResult) -> Iterator[str]:
    parameters, details = result.parameters, result.details
    if not details.curves:
        return
    definition = (
        "the shortest over which their states accumulated "
        f"{format_percent(details.curves.fraction)} of their information"
    )
    if parameters.method == "likelihood" and details.fixed_time_constants:
        yield (
            "Memory was modeled by Cinevox's constant gates, not by the trained gates of Shi "
            "et al. (2018). The voxel's temporal receptive window was the posterior median "
            "over VGG16's spatially pooled units with time constants of 0 to "
            f"{max(details.fixed_time_constants):.3g} s and mixtures of two of them; the units' "
            f"window was {definition}. The hemodynamic response's shape was free as well. Such "
            "memory is linear, so short windows are confounded with a slower hemodynamic "
            "response, and the intervals include that uncertainty."
        )
    elif parameters.method == "likelihood":
        yield (
            f"Units were grouped by their windows, {definition} on the test videos. The voxel's "
            "temporal receptive window was the posterior median over those groups, their "
            "mixtures, and VGG16's units with and without a constant gate; the hemodynamic "
            "response's shape was free as well."
        )
    else:
        yield (
            f"Its temporal receptive window was {definition}, with the units weighted by their "
            "absolute weights."
        )
        if details.fixed_time_constants:
            yield (
                "The units had Cinevox's constant gates, not the trained gates of Shi et al. "
                "(2018), so their accumulation was known in closed form."
            )
    yield f"Windows were censored at {parameters.horizon:g} s."


def _describe_timescale(result: MapsResult, model: ModelResult | None) -> str:
    details = result.details
    criterion = "VGG16's components that cross-validated best, under one hemodynamic peak"
    if details.likelihoods:
        units = "VGG16's units" if result.parameters.feedforward else "the model's input units"
        criterion = (
            f"{units}, as a posterior median given {_describe_responses(result, model)}, with a "
            "free hemodynamic peak"
        )
    return (
        f"A voxel's timescale was the time constant ({min(details.time_constants):g} to "
        f"{max(details.time_constants):g} s) of the exponential filter on {criterion}."
    )


def _describe_regions(result: MapsResult) -> Iterator[str]:
    """Only maps with likelihoods have region estimates and tests."""
    has_estimates = {_MAP_NAMES[row["map"]]: "estimate" in row for row in result.regions}
    if estimated_names := [name for name in has_estimates if has_estimates[name]]:
        yield (
            f"A region's {join_words(estimated_names)} came from its voxels' likelihoods by a "
            "hierarchical model, with correlated voxels down-weighted."
        )
    if any("p" in row for row in result.summary.contrasts):
        yield (
            "Contrasts between those estimates were two-sided z tests within the subject, with "
            "Benjamini–Hochberg correction within each map."
        )
    if averaged_names := [name for name in has_estimates if not has_estimates[name]]:
        yield (
            f"For the {join_words(averaged_names)}, regions and their contrasts were described by "
            "the means of their voxels, without a test."
        )
    if any("adjusted_mean" in row for row in result.regions):
        yield (
            "Adjusted means had a multiple of the map's cubic trend in accuracy removed, from 0 to "
            "1.5, whichever brought the regions closest together."
        )
