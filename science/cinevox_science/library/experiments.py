"""Experiments in silico without a server."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from cinevox_science.analyses import experiment as analysis
from cinevox_science.analyses import experiment_design
from cinevox_science.analyses.alignment import Alignment
from cinevox_science.analyses.basis import Reduction
from cinevox_science.analyses.experiment import Experiment
from cinevox_science.analyses.result import Groups
from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features.extract import restore_extractor
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.features.media_inputs import FilePath, Transcripts, load_presented_stimuli
from cinevox_science.features.stimulus_features import StimulusExtractor
from cinevox_science.formats.hashing import hash_file
from cinevox_science.formats.media import MediaInfo, probe_media_files
from cinevox_science.formats.media_files import group_by_subdirectory, list_media_files
from cinevox_science.geometry.regions import Atlas
from cinevox_science.library.model import EncodingModel
from cinevox_science.library.state import describe_space
from cinevox_science.library.videos import check_video
from cinevox_science.progress import Progress, ignore_progress, scale_progress
from cinevox_science.sharing.records import SpaceRecord
from cinevox_science.sharing.tensor_file import load_tensor

type Sources = FilePath | Iterable[FilePath]


def predict_amplitudes(
    model: EncodingModel,
    stimuli: Sources = (),
    *,
    sets: Mapping[str, Sources] | FilePath | None = None,
    contrasts: Sequence[Mapping[str, experiment_design.Labels]] | None = None,
    duration: float | None = None,
    features: FeatureSet | Mapping[str, FeatureSet] | None = None,
    transcripts: Transcripts | None = None,
    atlas: Atlas | None = None,
    groups: Groups = None,
    subject: str | None = None,
    alignment: Alignment | None = None,
    progress: Progress = ignore_progress,
) -> Experiment:
    """Predict each voxel's amplitude for many clips or still images, as `/predict` does.

    Args:
        model: Its networks are run with the options and the weights of the fit.
        stimuli: Paths of files and directories. If the model has only user-supplied features,
            names of stimuli in `features`.
        sets: Labelled sets, each like `stimuli`, or a directory with one subdirectory per set.
        contrasts: Each has labels of `sets` as `a` and `b`. By default the first of two sets minus
            the second, or each of more sets minus all others.
        duration: The seconds for which each still image is presented; 1 by default.
        features: The model's user-supplied spaces, by label if it has several spaces. A file is
            looked up by its name, or in a directory by its relative path.
        transcripts: As in `extract_features`, with the same keys as `features`.
        atlas, groups: Add `region_amplitude` and a region table.
        subject, alignment: As in `EncodingModel.predict`.
    """
    spaces, fitted = model.state.spaces, model.fitted
    supplied = {"": features} if isinstance(features, FeatureSet) else dict(features or {})
    if len(spaces) == len(supplied) == 1:
        supplied = {"": next(iter(supplied.values()))}
    signatures = {label: describe_space(space).signature for label, space in supplied.items()}
    expected = {label: space.signature for label, space in spaces.items() if not space.extractor}
    if signatures != expected:
        raise InputError(
            f"`features` is {signatures}; expected the model's user-supplied spaces, {expected}."
        )
    index = _StimulusIndex(has_files=len(supplied) < len(spaces))
    keys = index.add_sources(stimuli)
    design = experiment_design.resolve_design(keys, index.add_sets(sets or {}), contrasts)
    if not design.stimuli:
        raise InputError("`stimuli` and `sets` are empty; expected at least one stimulus.")
    names = list(index.names.values())
    infos = probe_media_files(list(zip(names, index.paths, strict=False)))
    duration = experiment_design.resolve_image_duration(
        duration, any(i.kind == "image" for i in infos)
    )
    scorer = _StimulusScorer(names, index.paths, infos, duration, transcripts)
    limits = pairwise(np.linspace(0, 0.95, len(spaces) + 1).tolist())
    for (label, space), (start, stop) in zip(spaces.items(), limits, strict=True):
        reductions = {n: fitted.reductions[n] for n, s in model.state.labels.items() if s == label}
        if label in supplied:
            experiment_design.check_hemodynamics(fitted.hemodynamics.is_convolved, "its features")
            scorer.score_supplied_space(label, supplied[label], reductions)
        else:
            scorer.score_extracted_space(space, reductions, scale_progress(progress, start, stop))
    if unread_indices := set(range(len(names))) - scorer.read_indices:
        raise InputError(
            f"{names[min(unread_indices)]} has no part that the model's feature spaces read."
        )
    indices = {key: row for row, key in enumerate(index.names)}
    rows, labels = (
        [indices[key] for key in design.stimuli],
        experiment_design.label_rows(design.stimuli, index.names),
    )
    return analysis.compute_amplitudes(
        fitted,
        {name: scores[rows] for name, scores in scorer.scores.items()},
        replace(design, stimuli=labels),
        atlas=atlas,
        groups=groups,
        subject=subject,
        alignment=alignment,
        notes=scorer.notes,
        progress=scale_progress(progress, 0.95, 1),
    )


@dataclass
class _StimulusIndex:
    """The distinct stimuli. The keys are hashes of their files or, without files, their names."""

    has_files: bool
    names: dict[str, str] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)

    def add_sources(self, sources: Sources) -> list[str]:
        """Return the key of each stimulus."""
        sources = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
        if not self.has_files:
            self.names |= {str(name): str(name) for name in sources}
            return list(map(str, sources))
        return [self._add_file(*file) for source in sources for file in _list_files(source).items()]

    def add_sets(self, sets: Mapping[str, Sources] | FilePath) -> dict[str, list[str]]:
        if isinstance(sets, Mapping):
            return {label: self.add_sources(sources) for label, sources in sets.items()}
        if not self.has_files:
            raise InputError(f"`sets` is {sets!r}; expected names in `features`, by label.")
        keys = {name: self._add_file(name, path) for name, path in _list_files(sets).items()}
        groups = group_by_subdirectory(list(keys))
        return {label: [keys[name] for name in names] for label, names in groups.items()}

    def _add_file(self, name: str, path: Path) -> str:
        if (key := hash_file(path)[:20]) not in self.names:
            self.names[key] = name
            self.paths.append(path)
        return key


def _list_files(source: FilePath) -> dict[str, Path]:
    if not (path := Path(source)).exists():
        raise InputError(f"There is no file or directory {str(source)!r}.")
    return list_media_files(path) if path.is_dir() else {path.name: path}


@dataclass
class _StimulusScorer:
    """Fills `scores`, (stimulus_count, component_count) by reduction. Without files, `paths` and
    `infos` are empty. `read_indices` are the stimuli that some space reads."""

    names: list[str]
    paths: list[Path]
    infos: list[MediaInfo]
    image_duration: float | None
    transcripts: Transcripts | None
    scores: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    read_indices: set[int] = field(default_factory=set)

    def score_supplied_space(
        self, label: str, features: FeatureSet, reductions: Mapping[str, Reduction]
    ) -> None:
        self._check_unique_names("features")
        durations = {}
        for index, name in enumerate(self.names):
            duration = (self.infos[index].duration or self.image_duration) if self.infos else None
            check_video({label: features}, name, duration)
            durations[name] = duration or features.durations[name]
        self.read_indices.update(range(len(self.names)))
        for name, reduction in reductions.items():
            self.scores[name] = analysis.score_feature_set(reduction, features, durations)

    def score_extracted_space(
        self, record: SpaceRecord, reductions: Mapping[str, Reduction], progress: Progress
    ) -> None:
        assert record.extractor is not None
        weights = None if record.weights is None else load_tensor(record.weights)
        spec, extractor = restore_extractor(
            record.extractor, layers := list(record.unit_counts), weights
        )
        if spec.modality == "words":
            self._check_unique_names("transcripts")
        stimuli = load_presented_stimuli(
            list(zip(self.names, self.paths, self.infos, strict=True)),
            self.image_duration,
            self.transcripts,
            spec,
            record.extractor.decoding_version,
        )
        residuals: list[float] = []
        for rows in StimulusExtractor(extractor, layers, record.rate).iter_batches(
            stimuli, progress
        ):
            for name, reduction in reductions.items():
                scores = analysis.score_stimulus_rows(reduction, rows)
                self.scores[name] = np.vstack([self.scores.get(name, scores[:0]), scores])
            residuals += rows.residuals.tolist()
        indices = [index for index, stimulus in enumerate(stimuli) if stimulus.load_media]
        self.read_indices.update(indices)
        self.notes += analysis.list_space_notes(
            spec.name, spec.modality, len(stimuli) - len(indices), np.array(residuals)
        )

    def _check_unique_names(self, parameter_name: str) -> None:
        ((name, count),) = Counter(self.names).most_common(1)
        if count > 1:
            raise InputError(
                f"{count} stimuli are named {name!r}, so `{parameter_name}` is ambiguous."
            )
