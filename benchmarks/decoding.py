"""From a 720p file to stored features, with a network that costs nothing.

The network reads 5 frames per second at 224 pixels and returns rows of VGG16's width. The baseline
is decoding version 1 in one background thread. The two alternate, and the median is reported.
Usage: python -m benchmarks.decoding [--workers COUNT ...] [--loops COUNT] [--rounds COUNT]
"""

import argparse
import time
from itertools import batched, product
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import torch

from cinevox_science.features.extraction import store_features
from cinevox_science.features.extractor import ExtractionCheckpoint, ExtractorOptions, Media
from cinevox_science.features.networks.frame_extractor import FrameExtractor
from cinevox_science.features.networks.interface import Network
from cinevox_science.formats.video import DECODING_VERSION, probe_video
from cinevox_services.backend import Backend
from cinevox_services.settings import Settings
from cinevox_services.storage.arrays import StagedObjects
from tests.support.data import DATA_DIRECTORY

VIDEO = DATA_DIRECTORY / "videos" / "big_buck_bunny_0_30.webm"
VIDEO_SECONDS = 30
LAYER_SHAPES = {
    "block2": (128, 56, 56),
    "block3": (256, 28, 28),
    "block4": (512, 14, 14),
    "block5": (512, 7, 7),
}


class ConstantNetwork(Network):
    layers, dtype, frame_rate = tuple(LAYER_SHAPES), torch.float32, 5

    def __init__(self):
        self.row = [
            torch.rand(1, *shape).contiguous(memory_format=torch.channels_last)
            for shape in LAYER_SHAPES.values()
        ]

    def iter_activations(self, frames, state=None):
        return (self.row for _ in batched(frames, self.frame_rate, strict=False))

    def iter_mean_activations(self, intervals, state=None):
        return ((row, None) for row in self.iter_activations(intervals))


def write_h264_copy(path):
    with av.open(VIDEO) as source, av.open(path, "w") as output:
        stream = output.add_stream("libx264", rate=24, options={"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = 1280, 720
        for frame in source.decode(video=0):
            frame.pict_type = 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def write_looped_video(source_path, path, loop_count):
    with av.open(path, "w") as output:
        for index in range(loop_count):
            with av.open(source_path) as source:
                if index == 0:
                    stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
                for packet in source.demux(video=0):
                    if packet.size:
                        offset = round(VIDEO_SECONDS * index / packet.time_base)
                        packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                        packet.stream = stream
                        output.mux(packet)
    return path


def measure_extraction(backend, media, sampling):
    """Return the sampled frames per second of wall time, and per second of CPU time."""
    extractor = FrameExtractor(ConstantNetwork(), ExtractorOptions(sampling=sampling))
    objects = StagedObjects(backend.store, "jobs/benchmark/1")
    writers = {layer: objects.create_writer(0).append for layer in LAYER_SHAPES}
    start_times = np.array([time.perf_counter(), time.process_time()])
    store_features(extractor, media, 1, writers, ExtractionCheckpoint(), lambda _: None)
    seconds = np.array([time.perf_counter(), time.process_time()]) - start_times
    objects.discard_objects()
    return media.count_samples(5) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[None], help="segments at once")
    parser.add_argument("--loops", type=int, default=2, help="repeats of the 30 s film")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        directory = Path(name)
        backend = Backend(Settings(data=directory / "data"))
        backend.prepare()
        sources = {"VP8": VIDEO, "H.264": write_h264_copy(directory / "h264.mp4")}
        for (codec, source), sampling in product(sources.items(), ("point", "mean")):
            path = write_looped_video(source, directory / "looped.mkv", arguments.loops)
            duration = probe_video(path).duration
            cases = [Media(path, duration, 1, worker_count=1)]
            cases += [
                Media(path, duration, DECODING_VERSION, worker_count=count)
                for count in arguments.workers
            ]
            rounds = [
                [measure_extraction(backend, media, sampling) for media in cases]
                for _ in range(arguments.rounds)
            ]
            baseline, *rates = np.median(rounds, 0)
            for count, rate in zip(arguments.workers, rates, strict=True):
                print(
                    f"{codec}, sampling={sampling}, workers={count or 'default'}: {rate[0]:.0f} "
                    f"frames/s against {baseline[0]:.0f}, {rate[0] / baseline[0]:.1f}×; per "
                    f"CPU-second {rate[1]:.0f} against {baseline[1]:.0f}"
                )


if __name__ == "__main__":
    main()
