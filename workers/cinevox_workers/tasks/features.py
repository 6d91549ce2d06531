"""Worker task of `features` jobs."""

from contextlib import nullcontext

import numpy as np

from cinevox_science.features.extraction import extract_baseline, store_features
from cinevox_science.features.extractor import ExtractionCheckpoint
from cinevox_science.features.feature_set import DEFAULT_LAYER
from cinevox_science.features.layout import FeatureLayout
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.formats.video import count_samples
from cinevox_services.db.models import FeatureUpload, Video
from cinevox_services.schemas.analyses.features import (
    FeaturesDetails,
    FeaturesParameters,
    FeaturesSummary,
)
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.features import load_extractor, load_upload_values
from cinevox_workers.repositories.frame_cache import share_frames
from cinevox_workers.repositories.inputs import load_media
from cinevox_workers.runtime.checkpointing import load_checkpoint, save_checkpoint
from cinevox_workers.runtime.shutdown import is_shutting_down


def run_task(context: TaskContext) -> TaskOutput:
    parameters = FeaturesParameters.parse_stored(context.parameters)
    if parameters.upload and parameters.uploaded:
        layout = FeatureLayout(**dict(parameters.uploaded))
        return _convert_upload(context, parameters, parameters.upload, layout)
    network = context.get_result(NetworkResult, parameters.network)
    layers, rate = parameters.layers, network.summary.rate
    progress = context.start_stage("extracting features")
    extractor = load_extractor(context, parameters)
    media = load_media(
        context, parameters.video, parameters.features_version, parameters.transcript
    )
    saved, state = load_checkpoint(context)
    # The stored key `seconds` counts rows.
    checkpoint = ExtractionCheckpoint(saved.get("seconds", 0), state)
    manifests = saved.get("arrays", {})
    writers = {
        name: context.staged_objects.create_writer(0, manifests.get(name)) for name in layers
    }

    def save_rows(snapshot: ExtractionCheckpoint) -> None:
        arrays = {layer: writer.manifest for layer, writer in writers.items()}
        save_checkpoint(context, {"seconds": snapshot.row_count, "arrays": arrays}, snapshot.state)

    spec = FeatureSpec.from_summary(dict(network.summary))
    reads_frames = spec.modality == "picture"
    with share_frames(context, parameters, media) if reads_frames else nullcontext(media) as source:
        appenders = {layer: writer.append for layer, writer in writers.items()}
        store_features(
            extractor, source, rate, appenders, checkpoint, save_rows, progress, is_shutting_down
        )
    baseline = extract_baseline(extractor, layers)
    return TaskOutput(
        f"Features of {context.get_resource(Video, parameters.video).name}, {network.title}",
        FeaturesSummary.from_attributes(
            parameters,
            seconds=count_samples(media.duration, 1),
            rate=rate,
            offset=spec.get_row_offset(parameters.sampling),
        ),
        details=FeaturesDetails(
            baseline={name: context.store_array(baseline[name]) for name in layers}
        ),
        arrays={layer: writer.finish() for layer, writer in writers.items()},
        extractor_provenance=extractor.provenance,
    )


def _convert_upload(
    context: TaskContext, parameters: FeaturesParameters, upload_id: str, layout: FeatureLayout
) -> TaskOutput:
    upload, video = (
        context.get_resource(FeatureUpload, upload_id),
        context.get_resource(Video, parameters.video),
    )
    values = load_upload_values(context, upload_id, layout, video.duration)
    summary = FeaturesSummary.from_attributes(
        parameters,
        seconds=count_samples(video.duration, 1),
        rate=layout.rate,
        offset=layout.offset,
        columns=list(layout.columns) or None,
    )
    baseline = context.store_array(np.zeros((1, layout.column_count), np.float32))
    return TaskOutput(
        f"Features of {video.name}, {upload.network}",
        summary,
        details=FeaturesDetails(baseline={DEFAULT_LAYER: baseline}),
        arrays={DEFAULT_LAYER: values},
    )
