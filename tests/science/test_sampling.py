"""`sampling="mean"`: a row is the mean over its second, with frames weighted by time on screen."""

from itertools import islice

import numpy as np
import pytest
import torch

from cinevox_science import InputError, extract_features
from cinevox_science.features import extraction, registry
from cinevox_science.features.extraction import iter_feature_chunks
from cinevox_science.features.extractor import (
    ExtractionCheckpoint,
    ExtractorOptions,
    FeatureSpace,
    Media,
)
from cinevox_science.features.networks.frame_extractor import FrameExtractor
from cinevox_science.features.networks.interface import ImageNetwork
from cinevox_science.features.networks.process_memory import ProcessMemory
from cinevox_science.features.networks.vgg16 import load_trunk
from cinevox_science.features.spec import C3D
from cinevox_science.formats.gates import GATE_SHAPES
from cinevox_science.formats.video import DECODING_VERSION, probe_video
from tests.support import reference
from tests.support.videos import generate_texture, write_video

IMAGES = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), "u1").repeat(4, 1).repeat(4, 2)
GRAY = np.full((32, 32, 3), 128, np.uint8)


class PixelNetwork(ImageNetwork):
    """Returns the squared pixels, whose mean differs from the response to the mean frame."""

    layers, dtype, frame_count = ("pixels",), torch.float32, 0

    def __call__(self, frames):
        self.frame_count += len(frames)
        return [torch.from_numpy((frames / 255) ** 2).float()]


def write_lossless_video(path, frames, rate):
    return write_video(path, frames, rate, codec="png", pixel_format="rgb24")


def iter_chunks(video, network, checkpoint=None):
    extractor = FrameExtractor(network, ExtractorOptions("", None, "float32", 32, "mean"))
    media = Media(video, probe_video(video).duration, DECODING_VERSION)
    return iter_feature_chunks(extractor, media, network.layers, 1, checkpoint)


def stack_rows(chunks):
    return np.vstack([np.hstack(list(chunk.values())) for chunk in chunks])


def average_seconds(rows, rate):
    return np.stack([rows[i : i + rate].mean(0) for i in range(0, len(rows), rate)])


def generate_flashes(frame_count, indices, image=IMAGES[0]):
    return [image if index in indices else GRAY for index in range(frame_count)]


SMALL_DOT = GRAY.copy()
SMALL_DOT[15:17, 15:17] = 255
# By name: the frames, their rate, and the number of frames that the network may process.
STIMULI = {
    "1 fps": (IMAGES[:3], 1, 3),
    "recurring images": (IMAGES[[0, 1, 2, 0, 2, 1]], 1, 3),
    "still image": ([IMAGES[0]] * 75, 30, 1),
    "2 fps": (IMAGES[:5], 2, 5),
    "3 fps": (IMAGES[:7], 3, 7),
    "3 fps encoded at 30": (IMAGES[:7].repeat(10, 0), 30, 7),
    "10 fps encoded at 60": (IMAGES[:20].repeat(6, 0), 60, 20),
    "20 fps of unrelated images": (IMAGES, 20, 40),
    "from 0.2 to 0.8 s": (generate_flashes(10, {1, 2, 3, 6, 7, 8}), 5, 4),
    "flashes of 17 ms": (generate_flashes(120, {1, 30, 71, 119}), 60, 4),
    "small dot for 80 ms": (generate_flashes(50, {6, 7}, SMALL_DOT), 25, 3),
    "flicker at 7.5 Hz": (np.tile(IMAGES[:2].repeat(2, 0), (15, 1, 1, 1)), 30, 4),
    "gray between images": (np.insert(IMAGES[:10], range(10), 128, 0).repeat(3, 0)[2:], 30, 13),
}


@pytest.mark.parametrize(("frames", "rate", "max_frame_count"), STIMULI.values(), ids=STIMULI)
def test_mean_rows_equal_the_mean_over_all_frames(tmp_path, frames, rate, max_frame_count):
    video, network = write_lossless_video(tmp_path / "a.mov", frames, rate), PixelNetwork()
    expected = average_seconds(((np.stack(frames) / 255) ** 2).reshape(len(frames), -1), rate)
    np.testing.assert_allclose(stack_rows(iter_chunks(video, network)), expected, atol=1e-5)
    assert network.frame_count <= max_frame_count


def test_continuous_motion_takes_five_frames_per_second(tmp_path):
    video, network = write_video(tmp_path / "a.mp4", generate_texture(60), 30), PixelNetwork()
    assert len(stack_rows(iter_chunks(video, network))) == 2
    assert network.frame_count == 10


def test_duration_beyond_the_last_frame_is_rejected(tmp_path):
    video = write_video(tmp_path / "a.mp4", IMAGES[:10], 5)
    with pytest.raises(InputError, match="The video is damaged"):
        list(Media(video, 4, DECODING_VERSION).iter_weighted_frames(5, 32))


def test_recurrent_rows_are_means_of_the_reference_states_and_resume(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    gates = {n: rng.uniform(-0.01, 0.01, shape).astype("f4") for n, shape in GATE_SHAPES.items()}
    video = write_lossless_video(tmp_path / "a.mov", IMAGES[:12], 5)
    blocks = reference.iter_reference_blocks(
        reference.load_reference_vgg16(), reference.decode_reference_frames(video, 5, 32, 12)
    )
    steps = reference.iter_reference_states(blocks, gates)
    expected = stack_rows([reference.convert_to_rows([states for states, _ in steps])])
    network = ProcessMemory(load_trunk("float32"), gates)
    rows = stack_rows(iter_chunks(video, network))
    np.testing.assert_allclose(rows, average_seconds(expected, 5), atol=1e-3, rtol=1e-3)

    monkeypatch.setattr(extraction, "CHUNK_SECONDS", 1)
    checkpoint = ExtractionCheckpoint()
    first_chunks = list(islice(iter_chunks(video, network, checkpoint), 1))
    resumed = stack_rows([*first_chunks, *iter_chunks(video, network, checkpoint)])
    np.testing.assert_allclose(resumed, rows, atol=1e-3, rtol=1e-3)


def test_sampling_sets_offset_and_origin_and_preserves_the_baseline(tmp_path):
    video = write_lossless_video(tmp_path / "a.mov", generate_flashes(10, {1, 2, 3}), 5)
    mean, point = (
        extract_features(video, frame_size=32, **options) for options in ({}, {"sampling": "point"})
    )
    assert (mean.offset, point.offset) == (0.5, 0)
    assert point.origin.endswith("frame_size=32, precision=fast, decoding_version=2)")
    assert mean.origin == point.origin.removesuffix(")") + ", sampling=mean)"
    image = write_lossless_video(tmp_path / "b.mov", IMAGES[:1], 1)
    for layer, row in extract_features(image, frame_size=32).values["b.mov"].items():
        baseline = mean.baseline[layer]
        assert np.array_equal(baseline, point.baseline[layer])
        for features, expected in (
            (point, np.vstack([baseline, baseline])),
            (mean, np.vstack([0.6 * row + 0.4 * baseline, baseline])),
        ):
            error = np.linalg.norm(features.values["a.mov"][layer] - expected)
            assert error < 0.01 * np.linalg.norm(expected)


def test_c3d_rows_are_the_same_for_either_sampling():
    assert (C3D.resolve_sampling("mean"), C3D.get_row_offset("mean")) == ("point", 0.5)


def test_extractor_that_ignores_sampling_is_rejected(monkeypatch):
    space = FeatureSpace(None, lambda options: FrameExtractor(PixelNetwork(), ExtractorOptions()))
    monkeypatch.setattr(registry, "load_feature_space", lambda architecture: space)
    with pytest.raises(InputError, match="'pixels' does not implement sampling='mean'"):
        registry.load_extractor("pixels", ExtractorOptions(sampling="mean"))
