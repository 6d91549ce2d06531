"""A whole study: CNN and recurrent models of three simulated subjects, and their predictions.

The peer is one script of plain PyTorch, scikit-learn and himalaya. It extracts and reduces each
network's features once for all subjects. Both start from the video files and the responses.
Usage: python -m benchmarks.study [TRAINING_SECONDS]
"""

import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import torch
from sklearn.decomposition import PCA
from torchvision.transforms import functional

from benchmarks.extraction import generate_random_gates
from benchmarks.measurement import (
    get_job_durations,
    list_environments,
    measure_resources,
    print_comparison,
    run_server,
)
from benchmarks.ridge import fit_himalaya
from cinevox_science.formats.gates import write_gates
from tests.support import natural, reference
from tests.support.data import DATA_DIRECTORY
from tests.support.simulation import compute_column_correlations, simulate_bold

SUBJECT_COUNT, VOXEL_COUNT, TEST_SECONDS = 3, 59_412, 30


def extract_peer_features(trunk, video, gates):
    """Return rows at 1 Hz by layer. `video` has 5 frames per second and 224 pixels."""
    with av.open(str(video)) as container:
        decoded_frames = islice(container.decode(video=0), 0, None, 1 if gates else 5)
        frames = torch.stack([functional.to_tensor(frame.to_image()) for frame in decoded_frames])
    frames = functional.normalize(frames, *reference.IMAGENET)
    blocks = reference.iter_reference_blocks(trunk, frames, 1)
    if gates:
        steps = islice(reference.iter_reference_states(blocks, gates), 0, None, 5)
        blocks = (states for states, _ in steps)
    return reference.convert_to_rows(list(blocks))


def run_peer_study(videos, gates, responses):
    trunk, predictions = reference.load_reference_vgg16(), []
    for weights in (None, gates):
        train, test = (extract_peer_features(trunk, video, weights) for video in videos)
        layer_scores = []
        for layer, rows in train.items():
            scale, pca = rows.var(0, ddof=1).sum() ** -0.5, PCA(0.9, svd_solver="full", copy=False)
            train_scores = scale * pca.fit_transform(rows)
            layer_scores.append([train_scores, scale * pca.transform(test[layer])])
        train, test = map(np.hstack, zip(*layer_scores, strict=True))
        pca = PCA(0.9, svd_solver="full").fit(train)
        x_train, x_test = (
            simulate_bold(pca.transform(scores), np.arange(len(scores))).astype("f4")
            for scores in (train, test)
        )
        polynomials = np.vander(np.linspace(-1, 1, len(x_train)), 2 + len(x_train) // 150)
        drift = np.linalg.qr(polynomials)[0].astype("f4")
        x_train -= drift @ (drift.T @ x_train)
        alphas = np.logspace(-5, 2, 15) * np.linalg.norm(x_train, 2) ** 2
        for y in responses:
            y = y - drift @ (drift.T @ y)
            predictions.append(x_test @ fit_himalaya(x_train, y / y.std(0), alphas).coef_)
    return predictions


def run_cinevox_study(client, videos, gates_path, responses):
    train, test = map(client.upload_video, videos)
    runs = [
        client.upload_recording(subject_responses, f"s{index}", video=train, tr=1)
        for index, subject_responses in enumerate(responses)
    ]
    models = [
        client.fit(
            recordings=[run],
            network=network,
            hemodynamics="canonical",
            sampling="point",
            ridge="plain",
        )
        for network in ("vgg16", client.upload_network(gates_path))
        for run in runs
    ]
    return [client.predict(model=model, video=test).array("prediction") for model in models]


def simulate_inputs(training_seconds, directory):
    """Return both videos' paths, and per subject responses (training_seconds, VOXEL_COUNT)."""
    rng, sources = np.random.default_rng(1), natural.load_sources(DATA_DIRECTORY, 224)
    videos = [
        natural.write_montage(directory / f"{duration}.mp4", sources, duration, rng)
        for duration in (training_seconds, TEST_SECONDS)
    ]
    with av.open(str(videos[0])) as container:
        thumbnails = [frame.to_image().resize((8, 8)) for frame in container.decode(video=0)]
    pixels = np.array(thumbnails)[::5].reshape(training_seconds, -1).astype(float)
    drive = pixels[:, rng.integers(192, size=VOXEL_COUNT // 100 + 1)]
    signal = np.tile(natural.simulate_responses(drive, 0, rng), 100)[:, :VOXEL_COUNT]
    noises = (rng.standard_normal(signal.shape, np.float32) for _ in range(SUBJECT_COUNT))
    return videos, [signal + noise for noise in noises]


def main(training_seconds, directory):
    gates = generate_random_gates()
    (directory / "gates").write_bytes(write_gates(gates))
    videos, responses = simulate_inputs(training_seconds, directory)
    peer_usage = None
    for name, settings in list_environments():
        with run_server(settings) as (server, client, _):
            if peer_usage is None:
                with measure_resources() as peer_usage:
                    expected = run_peer_study(videos, gates, responses)
            with measure_resources(server.process.pid) as usage:
                actual = run_cinevox_study(client, videos, directory / "gates", responses)
            kinds = ("features", "basis", "model", "prediction")
            durations = {kind: sum(get_job_durations(client, kind)) for kind in kinds}
        # The peer has no gray baseline before a video, so the first 16 s differ.
        agreement = min(
            np.median(compute_column_correlations(prediction[16:, :600], peer[16:, :600]))
            for prediction, peer in zip(actual, expected, strict=True)
        )
        print("  " + ", ".join(f"{kind} {duration:.0f} s" for kind, duration in durations.items()))
        gflop = (training_seconds + TEST_SECONDS) * (30.7 + 5 * 37.9)
        print_comparison(name, usage, peer_usage, gflop)
        print(f"  predictions agree at a median r of {agreement:.3f} or more")
        assert agreement > 0.9


if __name__ == "__main__":
    with TemporaryDirectory() as directory_name:
        main(int(sys.argv[1]) if sys.argv[1:] else 240, Path(directory_name))
