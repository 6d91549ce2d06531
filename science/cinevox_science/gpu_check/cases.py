"""Calls of each library function, whose results must agree between devices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

import cinevox_science as science
from cinevox_science.arrays import Array
from cinevox_science.gpu_check.random_models import TIMM_NAMES
from cinevox_science.gpu_check.stimuli import RUN_SECONDS, InputFiles, generate_colors

_NETWORKS = (
    *("vgg16", "vgg16-memory", "process-memory", "c3d", "motion-energy", "audio-spectrum"),
    *(f"timm:{name}" for name in TIMM_NAMES),
    *(f"hf:random/{name}" for name in ("dinov2", "vjepa2", "xclip", "whisper", "wav2vec2")),
    "transcript:random/gpt2",
)
_FEATURE_TOLERANCES = {"float32": 1e-3, "fast": 0.03}
_VOXEL_COUNT = 60


@dataclass(frozen=True)
class Case:
    """`tolerance` bounds the norm of the difference, relative to the norm of the CPU's result."""

    name: str
    tolerance: float
    compute: Callable[[], list[Array]]


def iter_cases(files: InputFiles) -> Iterator[Case]:
    for architecture in ("process-memory", "c3d"):
        yield Case(f"Training {architecture}", 0.05, partial(_train_network, files, architecture))
    for network in _NETWORKS:
        for precision, tolerance in _FEATURE_TOLERANCES.items():
            extract = partial(_extract_features, files, network, precision)
            yield Case(f"{network}, {precision}", tolerance, extract)
    study = _Study(files)
    yield Case("Joint fit, prediction and evaluation", 0.01, study.evaluate_joint_model)
    yield Case("Plain ridge by layer, and block permutation", 0.01, study.evaluate_plain_model)
    yield Case("Cross-validation with pooling", 0.01, study.cross_validate)
    yield Case("Comparison and group", 0.01, study.compare_models)
    yield Case("Alignment and decoding", 0.01, study.align_subjects)
    yield Case("Tuning", 0.02, study.compute_tuning)
    yield Case("Amplitudes of images and clips", 0.01, study.predict_amplitudes)
    for method in ("likelihood", "weights"):
        yield Case(f"Maps by {method}", 0.05, partial(study.compute_maps, method))


def _train_network(files: InputFiles, architecture: str) -> list[Array]:
    """The first process to train C3D, which is the CPU's, supplies its weights for extraction."""
    labels = {path: index % 2 for index, path in enumerate(files.clips)}
    train, validation = dict([*labels.items()][:4]), dict([*labels.items()][4:])
    frame_size, epochs = (None, 1) if architecture == "c3d" else (64, 3)
    network = science.train_network(
        train, validation, architecture, frame_size=frame_size, epochs=epochs
    )
    if not (path := files.directory / architecture).exists():
        path.write_bytes(network.weights)
    return [network.loss]


def _extract_features(files: InputFiles, network: str, precision: str) -> list[Array]:
    weights = {"process-memory": files.gates, "c3d": files.directory / "c3d"}.get(network)
    transcripts = files.transcript if network.startswith("transcript:") else None
    features = science.extract_features(
        files.clips[0], network, weights=weights, transcripts=transcripts, precision=precision
    )
    return [np.array(rows, np.float32) for rows in features.values[files.clips[0].name].values()]


class _Study:
    """Two simulated subjects whose voxels follow the runs' colors. The last run is the test."""

    def __init__(self, files: InputFiles) -> None:
        self._files = files

    @cached_property
    def _spaces(self) -> dict[str, Any]:
        extract = partial(science.extract_features, self._files.runs, precision="float32")
        return {
            "cnn": extract(frame_size=32),
            "recurrent": extract("process-memory", weights=self._files.gates, frame_size=32),
            "sound": extract("audio-spectrum"),
        }

    @cached_property
    def _recordings(self) -> dict[str, list[Any]]:
        rng, lags = np.random.default_rng(0), np.arange(20.0)
        hrf, mixing = lags**5 * np.exp(-lags), rng.standard_normal((18, _VOXEL_COUNT))

        def simulate_run(subject: str, index: int) -> Any:
            drive = generate_colors(index, RUN_SECONDS).reshape(RUN_SECONDS, -1) @ mixing
            signal = np.apply_along_axis(np.convolve, 0, drive - drive.mean(0), hrf)[:RUN_SECONDS]
            responses = signal / signal.std(0) + 0.3 * rng.standard_normal(signal.shape)
            return science.load_recording(responses, subject, video=self._files.runs[index], tr=1)

        return {s: [simulate_run(s, i) for i in range(len(self._files.runs))] for s in ("a", "b")}

    def evaluate_joint_model(self) -> list[Array]:
        model, result = self._evaluate_model(self._spaces, unique_variance=True)
        prediction = model.predict(self._spaces, self._files.runs[-1].name).prediction
        return [model.fitted.cv_r, prediction[:, :], result.r, result.p, result.r2_split]

    def evaluate_plain_model(self) -> list[Array]:
        model = science.EncodingModel(ridge="plain", per_layer=True, hemodynamics="delays")
        _, result = self._evaluate_model(self._spaces["cnn"], model, null_method="block")
        return [model.fitted.cv_r, result.r, result.p]

    def cross_validate(self) -> list[Array]:
        model, (own, pool) = science.EncodingModel(smoothing=True), self._recordings.values()
        result = science.cross_validate(model, self._spaces["cnn"], own, pool=pool)
        return [result.r, result.p]

    def compare_models(self) -> list[Array]:
        a, b = (
            [self._evaluate_model(self._spaces[label], subject=s)[1] for s in self._recordings]
            for label in ("cnn", "sound")
        )
        return [science.compare_models(a, b).delta_z, science.summarize_group(a, "r").mean]

    def align_subjects(self) -> list[Array]:
        training = {subject: runs[:-1] for subject, runs in self._recordings.items()}
        alignment, features = science.align_subjects(training), self._spaces["cnn"]
        model = science.EncodingModel().fit(
            features, [*training["a"], *training["b"]], alignment=alignment
        )
        test = self._recordings["a"][-1]
        decoding = science.decode_responses(model, features, test, window=3)
        return [np.array([alignment.isc_after]), *decoding.arrays.values()]

    def compute_maps(self, method: str) -> list[Array]:
        features = self._spaces["recurrent"]
        model, evaluation = self._evaluate_model(features)
        options = {"min_r": -1, "horizon": 8, "timescale": True, "feedforward": self._spaces["cnn"]}
        maps = science.compute_maps(model, features, evaluation, method=method, **options)
        return [maps.level, maps.trw, maps.timescale]

    def compute_tuning(self) -> list[Array]:
        features = self._spaces["cnn"]
        model, evaluation = self._evaluate_model(features)
        tuning = science.compute_tuning(model, features, evaluation=evaluation, min_r=0)
        return [tuning.x, tuning.y, tuning.layer_fraction[:, :]]

    def predict_amplitudes(self) -> list[Array]:
        model, _ = self._evaluate_model(self._spaces)
        stimuli = [self._files.image, *self._files.clips[:2]]
        return [science.predict_amplitudes(model, stimuli).amplitude[:, :]]

    def _evaluate_model(
        self, features: Any, model: Any = None, subject: str = "a", **options: Any
    ) -> tuple[Any, Any]:
        *train, test = self._recordings[subject]
        model = (model or science.EncodingModel()).fit(features, train)
        return model, model.evaluate(features, test, **options)
