"""Worker task of `experiment` jobs."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from cinevox_science.analyses import experiment as science
from cinevox_science.analyses.basis import Reduction
from cinevox_science.analyses.experiment_design import label_rows, resolve_design
from cinevox_science.arrays import Array
from cinevox_science.features.extractor import ExtractorProvenance
from cinevox_science.features.presentation import Stimulus
from cinevox_science.features.stimulus_features import MAX_POST_STIMULUS_SECONDS, StimulusExtractor
from cinevox_science.progress import Progress, scale_progress
from cinevox_services.db.models import Video
from cinevox_services.db.queries import get_all_or_raise
from cinevox_services.schemas.analyses.basis import BasisResult
from cinevox_services.schemas.analyses.experiment import (
    ExperimentDetails,
    ExperimentParameters,
    ExperimentSummary,
)
from cinevox_services.schemas.analyses.model import ModelResult
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.axes import ArrayAxes
from cinevox_services.schemas.options import ExtractionOptions
from cinevox_workers.context import TaskContext
from cinevox_workers.output import TaskOutput
from cinevox_workers.repositories.alignments import load_alignment
from cinevox_workers.repositories.features import load_extractor, load_uploaded_features
from cinevox_workers.repositories.inputs import load_atlas, load_media
from cinevox_workers.repositories.models import (
    check_pretrained_weights,
    format_network_titles,
    load_model,
)
from cinevox_workers.runtime.checkpointing import load_checkpoint, save_checkpoint
from cinevox_workers.runtime.shutdown import is_shutting_down

# Checkpoints are rarer than in other jobs, since each requires a pass over the basis.
_CHECKPOINT_INTERVAL_FACTOR = 8


def run_task(context: TaskContext) -> TaskOutput:
    parameters = ExperimentParameters.parse_stored(context.parameters)
    result = context.get_result(ModelResult, parameters.model)
    model, ids, spaces = load_model(context, result), parameters.stimuli, result.parameters.spaces
    with context.backend.database.begin_read() as session:
        videos = get_all_or_raise(session, Video, list(dict.fromkeys(ids)))
    scorer = _StimulusScorer(context, parameters, videos)
    basis_ids = dict(zip(result.parameters.reduction_labels, result.details.bases, strict=True))
    for (label, space), limits in zip(
        spaces.items(), pairwise(np.linspace(0, 0.95, len(spaces) + 1).tolist()), strict=True
    ):
        pairs = zip(model.reductions.items(), result.parameters.reduction_labels, strict=True)
        reductions = dict(item for item, reduction_label in pairs if reduction_label == label)
        if not space.uploaded:
            source = load_extractor(context, space).provenance.source
            basis = context.get_result(BasisResult, basis_ids[label])
            check_pretrained_weights(basis, [source] if source else [])
        scorer.score_space(
            label, space, reductions, context.start_stage("extracting features", *limits)
        )
    indices = {video.id: index for index, video in enumerate(videos)}
    sets = {label: [ids[row] for row in rows] for label, rows in parameters.sets}
    experiment = science.compute_amplitudes(
        model,
        {name: scores[[indices[id] for id in ids]] for name, scores in scorer.scores.items()},
        resolve_design(ids, sets, parameters.contrasts),
        atlas=load_atlas(context, parameters.atlas),
        groups=parameters.groups,
        subject=parameters.subject,
        alignment=load_alignment(context, parameters.alignment),
        notes=scorer.notes,
        create_sink=context.staged_objects.create_writer,
        progress=context.start_stage("predicting", 0.95),
    )
    summary = ExperimentSummary.from_attributes(
        parameters,
        pooled_subjects=experiment.pooled_subjects,
        stimuli=len(ids),
        images=sum(videos[indices[id]].kind == "image" for id in ids),
        voxels=experiment.amplitude.shape[1],
        sets=experiment.sets,
        contrasts=experiment.contrasts,
    )
    axes = _label_axes(
        experiment, label_rows(ids, {video.id: video.display_name for video in videos})
    )
    networks = format_network_titles(context, result.parameters)
    subject = parameters.subject or "the common space"
    return TaskOutput(
        f"Prediction for {len(ids):,} stimuli, {subject}, {networks}",
        summary,
        experiment,
        ExperimentDetails(axes=axes, max_post_stimulus_seconds=MAX_POST_STIMULUS_SECONDS),
        extractor_provenance=ExtractorProvenance(precisions=tuple(scorer.precisions)),
    )


class _StimulusScorer:
    """Fills `scores`, (video_count, component_count) by reduction, from the last checkpoint on."""

    def __init__(
        self, context: TaskContext, parameters: ExperimentParameters, videos: Sequence[Video]
    ) -> None:
        self._context, self._parameters, self._videos = context, parameters, videos
        self.notes, self.precisions = list[str](), set[str]()
        self._residuals, tensors = load_checkpoint(context)
        self.scores: dict[str, Array] = {n: t.numpy() for n, t in (tensors or {}).items()}

    def score_space(
        self,
        label: str,
        space: ExtractionOptions,
        reductions: Mapping[str, Reduction],
        progress: Progress,
    ) -> None:
        context, uploads = self._context, self._parameters.uploads[label]
        if space.uploaded:
            parts: dict[str, list[Array]] = {name: [] for name in reductions}
            for index, video in enumerate(self._videos, 1):
                features = load_uploaded_features(context, space, video, uploads[video.id])
                for name, reduction in reductions.items():
                    parts[name].append(
                        science.score_feature_set(reduction, features, features.durations)
                    )
                progress(index / len(self._videos))
            self.scores |= {name: np.vstack(parts[name]) for name in parts}
            return
        network = context.get_result(NetworkResult, space.network)
        extractor, absent_ids = (
            load_extractor(context, space),
            {*self._parameters.absent_stimuli[label]},
        )
        self.precisions.update(extractor.provenance.precisions)
        stimuli = [
            Stimulus(
                f"{video.name} ({video.id})",
                video.duration or self._parameters.duration or 0.0,
                video.kind == "image",
                None
                if video.id in absent_ids
                else partial(
                    load_media, context, video.id, space.features_version, uploads.get(video.id)
                ),
            )
            for video in self._videos
        ]
        stimulus_extractor = StimulusExtractor(extractor, space.layers, network.summary.rate)
        residuals = self._residuals.setdefault(label, [])
        progress = scale_progress(progress, len(residuals) / len(stimuli), 1)
        max_seconds = _CHECKPOINT_INTERVAL_FACTOR * context.backend.settings.checkpoint_seconds
        for rows in stimulus_extractor.iter_batches(
            stimuli[len(residuals) :],
            progress,
            lambda seconds: seconds > max_seconds or is_shutting_down(),
        ):
            for name, reduction in reductions.items():
                scores = science.score_stimulus_rows(reduction, rows)
                self.scores[name] = np.vstack([self.scores.get(name, scores[:0]), scores])
            residuals += rows.residuals.tolist()
            if len(residuals) < len(stimuli):
                tensors = {name: torch.from_numpy(array) for name, array in self.scores.items()}
                save_checkpoint(context, self._residuals, tensors)
        self.notes += science.list_space_notes(
            network.title, network.summary.modality, len(absent_ids), np.array(residuals)
        )


def _label_axes(experiment: science.Experiment, names: list[str]) -> dict[str, ArrayAxes]:
    regions = [row["region"] for row in experiment.regions]
    axes = {
        "amplitude": ArrayAxes(rows=names),
        "set_amplitude": ArrayAxes(rows=experiment.sets),
        "region_amplitude": ArrayAxes(rows=names, columns=regions, has_voxels=False),
    }
    contrasts = ArrayAxes(rows=[row["name"] for row in experiment.contrasts])
    axes |= dict.fromkeys(("contrast", "contrast_t", "contrast_p", "contrast_q"), contrasts)
    return {name: axes[name] for name in axes if name in experiment.arrays}
