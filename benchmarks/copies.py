"""Recognition of altered copies of natural video, false matches, and the cost of matching."""

import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np

from cinevox_science.formats.fingerprint import SAMPLE_RATE
from cinevox_science.timing.copies import find_copies
from cinevox_science.timing.runs import merge_intervals
from tests.support.copies import ALTERATIONS, CLIP_FRAME_RATE, build_run, load_clip, write_run
from tests.support.data import DATA_DIRECTORY

CLIP_COUNT = 30


def measure_shared_fraction(test_runs, training_runs):
    matched = merge_intervals(copy.interval for copy in find_copies(test_runs, training_runs))
    shown = [interval for run in test_runs for interval in run.intervals]
    return sum(i.stop - i.start for i in matched) / sum(i.stop - i.start for i in shown)


def measure_recognition(directory, paths):
    clips = [load_clip(path) for path in paths]
    frames = list(chain(*clips))
    training = [write_run(directory / "training.mp4", frames, crf=20)]
    variants = {name: alter(frames) for name, alter in ALTERATIONS.items()}
    variants["clips reordered"] = list(chain(*clips[::-1])), CLIP_FRAME_RATE
    variants["3 s of each clip"] = [f for clip in clips[::-1] for f in clip[:45]], CLIP_FRAME_RATE
    variants["reversed (distinct)"] = frames[::-1], CLIP_FRAME_RATE
    for name, arguments in variants.items():
        fraction = measure_shared_fraction(
            [write_run(directory / "test.mp4", *arguments)], training
        )
        print(f"{name}: {fraction:.1%} of {len(arguments[0]) / arguments[1]:.0f} s matched")


def measure_false_matches(directory, paths):
    """Clips of one source video share their scene and actors, and alternate between the sets."""
    runs = [write_run(directory / path.name, load_clip(path)) for path in paths]
    start_time = time.process_time()
    fraction = measure_shared_fraction(runs[::2], runs[1::2])
    seconds = time.process_time() - start_time
    print(f"{len(runs)} distinct clips: {fraction:.2%} matched, in {seconds:.2f} s of CPU")
    return runs


def measure_cost(runs, hour_count=3):
    """The films consist of the clips' descriptors, each time with its cells in another order."""
    rng = np.random.default_rng(0)
    clips = [descriptors[0] for run in runs for descriptors in run.fingerprints.values()]

    def generate_film(name):
        parts, duration = [], hour_count * 3600
        while sum(map(len, parts)) < duration * SAMPLE_RATE:
            order = rng.permutation(64)
            parts += [clip[:, np.r_[order, 64 + order]] for clip in clips]
        return build_run(name, np.vstack(parts)[None, : duration * SAMPLE_RATE], duration)

    film, other = generate_film("a"), generate_film("b")
    copy = build_run("c", film.fingerprints["a"], hour_count * 3600)
    for name, test_run in (("another film", other), ("its copy", copy)):
        start_time = time.process_time()
        fraction = measure_shared_fraction([test_run], [film])
        seconds = time.process_time() - start_time
        print(f"{hour_count} h against {name}: {fraction:.1%} matched, in {seconds:.1f} s of CPU")


def main():
    paths = sorted((DATA_DIRECTORY / "ucf11" / "train").glob("*/*"))
    with tempfile.TemporaryDirectory() as directory:
        measure_recognition(Path(directory), paths[:: len(paths) // CLIP_COUNT])
        measure_cost(measure_false_matches(Path(directory), paths))


if __name__ == "__main__":
    main()
