"""`motion-energy` beside pymoten, and `vgg16-memory` beside a plain float32 PyTorch loop.

From a file, Cinevox is timed through HTTP, from the request to stored features. The peers decode
with PyAV and save an array. pymoten runs its batched projection, the faster of its two. Times are
the best of `ROUND_COUNT` alternating rounds, after the weights are loaded.
Usage: python -m benchmarks.motion [SECONDS]
"""

import sys
import time
from itertools import islice

import av
import numpy as np
from moten.io import imagearray2luminance
from PIL.Image import Resampling

from benchmarks.measurement import run_server
from cinevox_science.features.extractor import ExtractorOptions
from cinevox_science.features.motion_energy import MotionEnergyExtractor
from cinevox_science.features.registry import load_extractor
from tests.support import motion_reference, plain_memory, reference
from tests.support.data import DATA_DIRECTORY
from tests.support.videos import write_video

SOURCE = DATA_DIRECTORY / "videos" / "big_buck_bunny_0_30.webm"
AGREEMENT_VIDEOS = ("big_buck_bunny_0_30.webm", "bikes.mp4", "chaplin.mp4")
FRAME_RATE, PAPER_FRAME_RATE, ROUND_COUNT = 24, 15, 2
MEMORY_SECONDS = 4


def compare_speed(case, run_cinevox, run_peer):
    """Print the times of both functions, and return their results."""
    seconds, results = np.zeros((ROUND_COUNT, 2)), [None, None]
    for round_index, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        results[index] = (run_cinevox, run_peer)[index]()
        seconds[round_index, index] = time.perf_counter() - start
    cinevox_seconds, peer_seconds = seconds.min(0)
    print(
        f"{case}: {cinevox_seconds:.2f} s against {peer_seconds:.2f} s, "
        f"{peer_seconds / cinevox_seconds:.1f}×"
    )
    return results


def compute_rows(frames, frame_rate):
    duration = len(frames) // frame_rate
    timed_frames = ((x, i / frame_rate, (i + 1) / frame_rate) for i, x in enumerate(frames))
    rows = MotionEnergyExtractor().iter_rows(timed_frames, duration, range(duration))
    return np.vstack([np.hstack([layer.cpu() for layer in row.values()]) for row in rows])


def run_pymoten(pyramid, frames):
    lightness = imagearray2luminance(frames, dtype=np.float32)
    return pyramid.average_seconds(pyramid.pyramid.project_stimulus_batched(lightness))


def print_agreement(name, frame_rate, seconds, mask_threshold):
    """Play the frames of a video at `frame_rate`. pymoten's filters are the same as Cinevox's at 15
    Hz with a `mask_threshold` of 0: it truncates them at whole frames, and at that threshold."""
    frames = motion_reference.read_frames(DATA_DIRECTORY / "videos" / name, seconds * frame_rate)
    frames = frames[: len(frames) // frame_rate * frame_rate]
    expected = motion_reference.ReferencePyramid(frame_rate, mask_threshold).compute_rows(frames)
    r = motion_reference.correlate_columns(compute_rows(frames, frame_rate), expected)
    print(
        f"{name}, {len(expected)} s at {frame_rate} Hz, {mask_threshold=}: r with pymoten has a "
        f"minimum of {r.min():.4f} and a median of {np.median(r):.4f}; {np.sum(~(r >= 0.99))} of "
        f"{len(r):,} filters are under 0.99"
    )


def write_excerpt(path, seconds):
    with av.open(str(SOURCE)) as container:
        frames = islice(container.decode(video=0), seconds * FRAME_RATE)
        pixels = [frame.to_ndarray(format="rgb24") for frame in frames]
    return write_video(path, pixels, FRAME_RATE, preset="veryfast")


def create_extraction(client, path, network):
    """Return a function that extracts the features again, and returns the result."""
    video, results = client.upload_video(path), []
    client.features(video=DATA_DIRECTORY / "videos" / "dolbyVision-hdr.MOV", network=network)

    def run_extraction():
        if results:
            client.delete(f"/results/{results.pop().id}")
        results.append(client.features(video=video, network=network))
        return results[-1]

    return run_extraction


def measure_motion_energy(client, directory, seconds):
    path = write_excerpt(directory / "motion.mp4", seconds)
    frames, pyramid = (
        motion_reference.read_frames(path),
        motion_reference.ReferencePyramid(FRAME_RATE),
    )
    compare_speed(
        f"motion-energy, {len(frames)} decoded frames",
        lambda: compute_rows(frames, FRAME_RATE),
        lambda: run_pymoten(pyramid, frames),
    )
    compare_speed(
        "motion-energy, from file to stored features",
        create_extraction(client, path, "motion-energy"),
        lambda: np.save(
            directory / "peer", run_pymoten(pyramid, motion_reference.read_frames(path))
        ),
    )


def measure_fixed_memory(client, directory, seconds):
    """The peer reads five frames a second. From a file Cinevox reads more, at abrupt changes."""
    path, trunk = write_excerpt(directory / "memory.mp4", seconds), reference.load_reference_vgg16()
    network = load_extractor(
        "vgg16-memory", ExtractorOptions(frame_size=224, sampling="mean")
    ).network

    def decode_frames():
        indices = {int((step + 0.5) * FRAME_RATE / 5) for step in range(5 * seconds)}
        with av.open(str(path)) as container:
            return [
                np.asarray(frame.to_image().resize((224, 224), Resampling.BILINEAR))
                for index, frame in enumerate(container.decode(video=0))
                if index in indices
            ]

    def run_peer(frames):
        return plain_memory.compute_rows(trunk, plain_memory.normalize_frames(frames), "mean")

    frames = decode_frames()
    rows, expected = compare_speed(
        f"vgg16-memory, {len(frames)} decoded frames of 224 pixels",
        lambda: [row for row, _ in network.iter_mean_activations([(x, 0.2)] for x in frames)],
        lambda: run_peer(frames),
    )
    actual = reference.convert_to_rows([[layer.cpu() for layer in row] for row in rows])
    errors = [np.linalg.norm(actual[n] - x) / np.linalg.norm(x) for n, x in expected.items()]
    print(f"vgg16-memory differs from the plain loop by at most {max(errors):.3%} in a layer")
    compare_speed(
        "vgg16-memory, from file to stored features",
        create_extraction(client, path, "vgg16-memory"),
        lambda: np.savez(directory / "peer", **run_peer(decode_frames())),
    )


def main():
    seconds = int(sys.argv[1]) if sys.argv[1:] else 15
    for name in AGREEMENT_VIDEOS:
        print_agreement(name, PAPER_FRAME_RATE, seconds, 0)
    for frame_rate in (PAPER_FRAME_RATE, FRAME_RATE):
        print_agreement(SOURCE.name, frame_rate, seconds, 0.001)
    with run_server() as (_, client, directory):
        measure_motion_energy(client, directory, seconds)
        measure_fixed_memory(client, directory, min(seconds, MEMORY_SECONDS))


if __name__ == "__main__":
    main()
