"""Extractors, extracted features and their PCA bases."""

from dataclasses import replace

from cinevox_science.analyses.basis import Reduction
from cinevox_science.arrays import Array
from cinevox_science.encoding.reduction import Basis, LayerStatistics
from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.extractor import Extractor, ExtractorOptions
from cinevox_science.features.feature_set import DEFAULT_LAYER, FeatureSet
from cinevox_science.features.layout import FeatureLayout
from cinevox_science.features.policy import RepositoryPolicy
from cinevox_science.features.resampling import convert_layout
from cinevox_science.features.spec import FeatureSpec
from cinevox_services.db.models import FeatureUpload, Video
from cinevox_services.jobs.versions import get_current_version
from cinevox_services.schemas.analyses.basis import BasisResult
from cinevox_services.schemas.analyses.features import FeaturesResult
from cinevox_services.schemas.analyses.gates import GatesParameters
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ExtractionOptions
from cinevox_workers.context import TaskContext

_extractor_cache: dict[tuple[str, ExtractorOptions], Extractor] = {}


def load_extractor(context: TaskContext, options: ExtractionOptions | GatesParameters) -> Extractor:
    """The most recently used extractor is cached."""
    if options.features_version > (max_version := get_current_version(JobKind.FEATURES)):
        raise InputError(
            f"The job requires features_version={options.features_version}, but this worker "
            f"supports at most {max_version}. Upgrade the worker."
        )
    network = context.get_result(NetworkResult, options.network)
    spec, settings = FeatureSpec.from_summary(dict(network.summary)), context.backend.settings
    RepositoryPolicy(settings.allowed_repositories, settings.max_model_bytes).check_spec(spec)
    extractor_options = build_extractor_options(spec, options)
    if (key := (network.digest or network.id, extractor_options)) not in _extractor_cache:
        _extractor_cache.clear()
        weights = context.fetch_file(network.details.weights) if network.details.weights else None
        _extractor_cache[key] = registry.load_extractor(
            spec.architecture, replace(extractor_options, weights=weights)
        )
    return _extractor_cache[key]


def build_extractor_options(
    spec: FeatureSpec, options: ExtractionOptions | GatesParameters
) -> ExtractorOptions:
    """The result has no `weights`."""
    common = ExtractorOptions(spec.variant, None, options.precision, options.frame_size)
    if isinstance(options, GatesParameters):
        return replace(common, layers=spec.layers)
    return replace(
        common, sampling=options.sampling, layers=tuple(options.layers), pooling=options.pooling
    )


def load_feature_set(context: TaskContext, options: ExtractionOptions) -> FeatureSet:
    """Load the job's dependencies that were extracted with `options`."""
    options = ExtractionOptions.from_attributes(options)
    results = [
        result
        for result in context.list_dependencies(FeaturesResult)
        if ExtractionOptions.from_attributes(result.parameters) == options
    ]
    network, baseline = (
        context.get_result(NetworkResult, options.network),
        results[0].details.baseline,
    )
    spec, layout = FeatureSpec.from_summary(dict(network.summary)), options.uploaded
    return FeatureSet(
        {
            r.summary.video: {n: context.open_array(r.arrays[n]) for n in options.layers}
            for r in results
        },
        (layout or spec).rate,
        layout.offset if layout else spec.get_row_offset(options.sampling),
        {layer: context.open_array(baseline[layer]) for layer in options.layers},
        columns=layout.columns if layout else (),
        is_tabular=layout is not None,
        retains_all_components=spec.retains_all_components,
    )


def load_upload_values(
    context: TaskContext, id: str, layout: FeatureLayout, duration: float
) -> Array:
    """Return a feature upload's values in `layout`, for a video of `duration` seconds."""
    upload = context.get_resource(FeatureUpload, id)
    values = context.open_array(upload.arrays[DEFAULT_LAYER]).load()
    return convert_layout(values, FeatureLayout.from_dict(upload.layout), layout, duration)


def load_uploaded_features(
    context: TaskContext, options: ExtractionOptions, video: Video, upload_id: str
) -> FeatureSet:
    """Load one video's upload, without a `features` job."""
    assert options.uploaded is not None
    layout, name = FeatureLayout(**dict(options.uploaded)), f"{video.name} ({video.id})"
    values = load_upload_values(context, upload_id, layout, video.duration)
    return FeatureSet({name: values}, layout.rate, layout.offset, durations={name: video.duration})


def load_reduction(context: TaskContext, result: BasisResult) -> Reduction:
    details = result.details
    layers = tuple(LayerStatistics(**layer) for layer in details.layers)
    return Reduction(
        basis=Basis(
            layers, context.open_array(details.mean), context.open_array(details.components)
        ),
        scores=context.open_array(details.scores),
        rows=details.rows,
        rate=details.rate,
        offset=details.offset,
        training_seconds=result.summary.training_seconds,
        notes=result.notes,
    )
