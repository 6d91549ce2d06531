"""Video, speech and language models from file to stored features, against plain transformers loops.

Both sides load the model, read the file and write the default layers to disk. The plain loops run
in float32, skip unused towers and predictors, and make one forward pass per window. Cinevox also
computes the baseline, which is one more window. The transcripts are simulated.
Usage: python -m benchmarks.temporal_models [CASE ...] [--scale FRACTION]
The case `vjepa2` runs only when it is named: on a CPU, one window takes minutes.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

from cinevox_science import extract_features
from cinevox_science.compute.device import get_device, get_device_name, get_fast_dtype
from cinevox_science.features import registry
from cinevox_science.features.transformers.hub import open_repository
from cinevox_science.formats.words import TimedWord
from tests.support import plain_temporal
from tests.support.data import DATA_DIRECTORY
from tests.support.sounds import write_sound
from tests.support.videos import write_video

FILM = DATA_DIRECTORY / "videos" / "big_buck_bunny_0_30.webm"
FILM_SECONDS = 30
WORDS_PER_SECOND = 2.5
TEXT = (
    "Early one morning the rabbit crawled out of his burrow, stretched, and admired a butterfly. "
    "Three mischievous rodents watched him from a branch, and one of them threw an apple."
)


def prepare_video(directory, repository, duration, rate):
    """Return the stimulus's arguments to `extract_features`, and the plain loop."""
    with av.open(str(FILM)) as container:
        frames = zip(range(24 * duration), container.decode(video=0), strict=False)
        pixels = [frame.to_ndarray(format="rgb24", width=640, height=360) for _, frame in frames]
    path = write_video(directory / "film.mp4", pixels, 24, preset="ultrafast")
    return {"videos": path}, partial(plain_temporal.run_video_loop, repository, path, rate=rate)


def decode_sound(path):
    resampler = av.AudioResampler("fltp", "mono", 16_000)
    with av.open(str(path)) as container:
        frames = [f for frame in container.decode(audio=0) for f in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def prepare_speech(directory, repository, duration):
    samples = decode_sound(FILM)[: duration * 16_000]
    path = write_sound(directory / "sound.wav", samples, rate=16_000)

    def run_plain_loop(layers):
        return plain_temporal.run_speech_loop(repository, decode_sound(path), layers)

    return {"videos": path}, run_plain_loop


def prepare_transcript(directory, repository, duration, per_token=False):
    texts = np.random.default_rng(0).choice(TEXT.split(), round(duration * WORDS_PER_SECOND))
    lines = [f"{text}\t{index / WORDS_PER_SECOND:.2f}\t0.3" for index, text in enumerate(texts)]
    path = directory / "words.tsv"
    path.write_text("\n".join(["word\tonset\tduration", *lines]))

    def run_plain_loop(layers):
        rows = (line.split("\t") for line in path.read_text().splitlines()[1:])
        words = [TimedWord(text, float(onset), float(length)) for text, onset, length in rows]
        return plain_temporal.run_transcript_loop(
            repository, words, duration, layers, per_token=per_token
        )

    return {"videos": {"story": duration}, "transcripts": {"story": path}}, run_plain_loop


GPT2 = "transcript:openai-community/gpt2"
# The network, the stimulus's duration in seconds, and the function that writes the stimulus.
CASES = {
    "xclip": ("hf:microsoft/xclip-base-patch32", 20, partial(prepare_video, rate=8)),
    "whisper": ("hf:openai/whisper-tiny", FILM_SECONDS, prepare_speech),
    "wav2vec2": ("hf:facebook/wav2vec2-base-960h", 20, prepare_speech),
    "gpt2": (GPT2, 600, prepare_transcript),
    "gpt2-per-token": (GPT2, 20, partial(prepare_transcript, per_token=True)),
    "vjepa2": (
        "hf:facebook/vjepa2-vitl-fpc64-256",
        FILM_SECONDS if get_device().type == "cuda" else 3,
        partial(prepare_video, rate=16),
    ),
}


def measure_call(function):
    """Return the result, and the wall time and the CPU time in seconds."""
    start = np.array([time.perf_counter(), time.process_time()])
    return function(), [time.perf_counter(), time.process_time()] - start


def run_case(name, scale, directory):
    network, duration, prepare_stimulus = CASES[name]
    repository, duration = network.partition(":")[2], max(1, round(duration * scale))
    arguments, run_plain_loop = prepare_stimulus(directory, repository, duration)
    # Neither side is charged for the download, the imports or the first read of the weights.
    open_repository(repository).download()
    plain_temporal.load_plain_model(repository)
    layers = registry.get_built_in_spec(network).default_layers

    def store_plain_features():
        np.savez(directory / "plain.npz", **(rows := run_plain_loop(layers)))
        return rows

    expected, plain_times = measure_call(store_plain_features)
    features, times = measure_call(lambda: extract_features(network=network, **arguments))
    (actual,) = features.values.values()
    wall_ratio, cpu_ratio = plain_times / times
    print(
        f"{name}, {duration} s of stimulus: {times[0]:.1f} s against {plain_times[0]:.1f} s, "
        f"{wall_ratio:.1f}× (CPU time {times[1]:.1f} s against {plain_times[1]:.1f} s, "
        f"{cpu_ratio:.1f}×); largest error of a row "
        f"{plain_temporal.compute_relative_error(actual, expected):.3%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--scale", type=float, default=1, help="Scales the stimuli's durations.")
    options = parser.parse_args()
    print(f"{get_device_name()}, {get_fast_dtype()}")
    for case in options.cases or [name for name in CASES if name != "vjepa2"]:
        with TemporaryDirectory() as temporary_directory:
            run_case(case, options.scale, Path(temporary_directory))
