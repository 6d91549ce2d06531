"""Predicting 500 still images through the server, against the extraction of their features.

Usage: python -m benchmarks.experiments [IMAGE_COUNT [TRAINING_SECONDS]]

The images are simulated, with a 1/f spectrum. They are independent, so the PCA retains more
components than for a film of the same length, which makes the prediction slower.
"""

import sys
import time
from functools import partial

import numpy as np
from PIL import Image

from benchmarks.measurement import run_server
from cinevox_science.features import registry
from cinevox_science.features.extractor import ExtractorOptions, Media
from cinevox_science.features.presentation import Stimulus
from cinevox_science.features.spec import VGG16
from cinevox_science.features.stimulus_features import StimulusExtractor
from cinevox_science.formats.video import DECODING_VERSION
from tests.support.videos import write_video

IMAGE_SIZE, VOXEL_COUNT = 256, 10_000


def generate_image(rng):
    frequencies = np.hypot(np.fft.fftfreq(IMAGE_SIZE)[:, None], np.fft.rfftfreq(IMAGE_SIZE))
    phases = rng.random((3, *frequencies.shape))
    channels = np.fft.irfft2(np.exp(2j * np.pi * phases) / np.maximum(frequencies, 1 / IMAGE_SIZE))
    return (128 + 40 * channels.T / channels.std()).clip(0, 255).astype(np.uint8).copy()


def time_extraction(paths):
    """Return the seconds that decoding, the network and writing the rows take, after a warm-up."""
    extractor = registry.load_extractor("vgg16", ExtractorOptions(frame_size=VGG16.frame_size))
    stimuli = [Stimulus(p.name, 1, True, partial(Media, p, 1, DECODING_VERSION)) for p in paths]
    stimulus_extractor = StimulusExtractor(extractor, VGG16.layers, 1)
    list(stimulus_extractor.iter_batches(stimuli[:8]))
    start = time.perf_counter()
    list(stimulus_extractor.iter_batches(stimuli))
    return time.perf_counter() - start


def run_benchmark(image_count=500, training_seconds=300):
    rng = np.random.default_rng(0)
    with run_server() as (_, client, directory):
        frames = [generate_image(rng) for _ in range(training_seconds)]
        video = write_video(directory / "training.mp4", frames, 1, preset="ultrafast")
        responses = rng.standard_normal((training_seconds, VOXEL_COUNT), np.float32)
        recording = client.upload_recording(responses, "simulated", video=video, tr=1)
        model = client.fit(recordings=[recording], network="vgg16", hemodynamics="canonical")
        (image_directory := directory / "images").mkdir()
        paths = [image_directory / f"{index}.jpg" for index in range(image_count)]
        for path in paths:
            Image.fromarray(generate_image(rng)).save(path, quality=90)
        start = time.perf_counter()
        ids = client.upload_videos(image_directory)
        print(f"Upload of {image_count} JPEG images: {time.perf_counter() - start:.1f} s")
        extraction_seconds, start = time_extraction(paths), time.perf_counter()
        result = client.predict(model=model, sets={"a": ids[::2], "b": ids[1::2]})
        seconds = time.perf_counter() - start
        assert result["arrays"]["amplitude"]["shape"] == [image_count, VOXEL_COUNT]
        print(
            f"VGG16, {model.summary['components']} components, {VOXEL_COUNT:,} voxels: predicted "
            f"in {seconds:.1f} s from request to result, extracted in {extraction_seconds:.1f} s; "
            f"{seconds / extraction_seconds:.2f}× (target: at most 1.3×)"
        )


if __name__ == "__main__":
    run_benchmark(*map(int, sys.argv[1:]))
