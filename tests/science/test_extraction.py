import hashlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from cinevox_science import InputError
from cinevox_science.features import extraction, registry
from cinevox_science.features.extract import extract_features
from cinevox_science.features.extraction import (
    extract_baseline,
    iter_feature_chunks,
    store_features,
)
from cinevox_science.features.extractor import (
    ExtractionCheckpoint,
    Extractor,
    ExtractorOptions,
    Media,
)
from cinevox_science.features.networks.frame_extractor import FrameExtractor
from cinevox_science.features.networks.interface import ImageNetwork
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.formats.video import DECODING_VERSION
from tests.support.videos import write_quadrant_video

PLUGIN = """
import numpy as np
from cinevox_science.features.extractor import ExtractionCheckpoint, Extractor, FeatureSpace
from cinevox_science.features.spec import FeatureSpec

class Ramp(Extractor):
    def iter_chunks(self, media, checkpoint):
        rows = np.arange(round(2 * media.duration) * 3).reshape(-1, 3) * 1e5
        return [{"up": chunk, "down": -chunk[:, :1]} for chunk in np.array_split(rows, 3)]

    def compute_baseline(self):
        return {"up": [[1, 2, 3]], "down": [[4]]}

SPEC = FeatureSpec("ramp", ("up", "down"), rate=2, row_offset=0.25)
FEATURE_SPACE = FeatureSpace(lambda variant: SPEC, lambda options: Ramp())
"""


class ArrayExtractor(Extractor):
    def __init__(self, chunk, storage_dtype=np.float32):
        self.chunk, self.storage_dtype = chunk, storage_dtype

    def iter_chunks(self, media, checkpoint):
        yield self.chunk

    def compute_baseline(self):
        return self.chunk


class ConstantNetwork(ImageNetwork):
    layers, dtype, source = ("large",), torch.float32, ""

    def __call__(self, frames):
        return [torch.full((len(frames), 2, 3, 3), 70_000.0)]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_quadrant_video(tmp_path_factory.mktemp("video") / "a.mp4", 2, seed=0)[0]


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    (tmp_path / "ramp_plugin.py").write_text(PLUGIN)
    metadata = tmp_path / "ramp-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: ramp\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[cinevox.feature_spaces]\nramp = ramp_plugin:FEATURE_SPACE\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry._find_entry_points.cache_clear()
    yield tmp_path
    registry._find_entry_points.cache_clear()


def test_entry_point_space_keeps_its_rate_offset_and_baseline(plugin_directory, video):
    long_video, _ = write_quadrant_video(plugin_directory / "b.mp4", 70, seed=1)
    fractions = []
    features = extract_features([video, long_video], "ramp", progress=fractions.append)
    assert (features.rate, features.offset) == (2, 0.25)
    assert features.baseline["up"].tolist() == [[1, 2, 3]]
    assert features.durations == pytest.approx({"a.mp4": 2, "b.mp4": 70})
    assert features.digests["a.mp4"] == hashlib.sha256(video.read_bytes()).hexdigest()
    for name, row_count in (("a.mp4", 4), ("b.mp4", 140)):
        expected = np.arange(row_count * 3).reshape(-1, 3) * 1e5
        assert np.array_equal(features.values[name]["up"], expected)
        assert np.array_equal(features.values[name]["down"], -expected[:, :1])
        assert features.values[name]["up"].flags.f_contiguous
    # After each of the extractor's three chunks per video, and after 64 seconds of the second.
    assert fractions == pytest.approx(np.array([2, 3, 4, 51, 98, 132, 144]) / 144)
    with pytest.raises(InputError, match="ramp takes no `frame_size`"):
        extract_features(video, "ramp", frame_size=32)


def test_registry_lookup_does_not_import_torch(plugin_directory):
    code = (
        "import sys; from cinevox_science.features.registry import is_registered; "
        "print(*map(is_registered, ['ramp', 'timm:x', 'convolution']), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=plugin_directory, text=True)
    assert output.split() == ["True", "True", "False", "False"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["block9"]}, "vgg16 has no layer 'block9'"),
        ({"precision": "half"}, "`precision` is 'half'"),
        ({"network": "vgg17"}, "'vgg17'; expected one of .*hf:OWNER/NAME, motion-energy"),
        ({"network": "vgg16:large"}, "no network with the id 'vgg16:large'"),
        ({"network": "c3d"}, "pass `weights`"),
        ({"weights": os.devnull}, "cannot be imported for 'vgg16'"),
        ({"videos": ["x/a.mp4", "y/a.mp4"]}, "2 files named 'a.mp4'"),
        ({"videos": "missing.mp4"}, "'missing.mp4', which is not a file"),
        ({"videos": []}, "`videos` is empty"),
    ],
)
def test_extract_features_rejects_invalid_options(video, options, message):
    with pytest.raises(InputError, match=message):
        extract_features(**{"videos": video} | options)


def test_float16_overflow_is_rejected_and_float32_is_exact(video):
    def extract_chunks(precision):
        extractor = FrameExtractor(ConstantNetwork(), ExtractorOptions("", None, precision, 32))
        return list(iter_feature_chunks(extractor, Media(video, 2, DECODING_VERSION), ["large"], 1))

    with pytest.raises(InputError, match=r"'large' has the value 70000.*precision=\"float32\""):
        extract_chunks("fast")
    assert np.array_equal(extract_chunks("float32")[0]["large"], np.full((2, 18), 70_000))


@pytest.mark.parametrize(
    ("chunk", "storage_dtype", "message"),
    [
        ({"a": [[0], [1]], "b": [[0], [-1e5]]}, np.float16, "'b' has the value -100000"),
        ({"a": [[0], [1]], "b": [[0], [1e39]]}, np.float32, r"'b' has the value 1e\+39"),
        ({"a": [[0, np.nan], [1, 1]], "b": [[0], [1]]}, np.float16, "'a' has the value nan"),
        ({"a": [[0, np.inf], [1, 1]], "b": [[0], [1]]}, np.float32, "'a' has the value inf"),
        ({"a": [[0]], "b": [[0]]}, np.float32, "yielded 1 rows; expected 2"),
        ({"a": [[0]] * 3, "b": [[0]] * 3}, np.float32, "too many rows; expected 2"),
        ({"a": [[0]] * 2, "b": [[0]] * 3}, np.float32, "of equal length"),
        ({"a": [[0]] * 2}, np.float32, r"expected \['a', 'b'\]"),
    ],
)
def test_invalid_extractor_output_is_rejected(video, chunk, storage_dtype, message):
    extractor = ArrayExtractor(chunk, storage_dtype)
    with pytest.raises(InputError, match=message):
        list(iter_feature_chunks(extractor, Media(video, 2, DECODING_VERSION), ["a", "b"], 1))


class CountingExtractor(Extractor):
    """Row k has the units 0 to 5 plus k, in channels-last order. It modifies its state in place."""

    storage_dtype = np.float16

    def iter_chunks(self, media, checkpoint):
        checkpoint.state = torch.zeros(()) if checkpoint.state is None else checkpoint.state
        while checkpoint.row_count < media.duration:
            row = torch.arange(6.0).view(1, 2, 3, 1) + checkpoint.state
            checkpoint.row_count, checkpoint.state = (
                checkpoint.row_count + 1,
                checkpoint.state.add_(1),
            )
            yield {"a": row.contiguous(memory_format=torch.channels_last)}

    def compute_baseline(self):
        return {"a": np.zeros((1, 6))}


def store_rows(row_count, write_block, save_checkpoint, checkpoint=None, **options):
    media, checkpoint = (
        Media(Path(), row_count, DECODING_VERSION),
        checkpoint or ExtractionCheckpoint(),
    )
    store_features(
        CountingExtractor(), media, 1, {"a": write_block}, checkpoint, save_checkpoint, **options
    )


def test_storage_overlaps_extraction_and_checkpoints_match_the_stored_rows():
    blocks, checkpoints, is_ahead = [], [], threading.Event()

    def write_block(block):
        assert is_ahead.wait(60)
        blocks.append(block)

    store_rows(150, write_block, checkpoints.append, progress=lambda x: x > 0.8 and is_ahead.set())
    assert [(c.row_count, c.state.item()) for c in checkpoints] == [(64, 64), (128, 128)]
    assert all(block.flags.f_contiguous and block.dtype == np.float16 for block in blocks)
    expected = np.arange(150)[:, None] + np.arange(6)
    assert np.array_equal(np.vstack(blocks), expected)
    del blocks[1:]
    store_rows(150, write_block, checkpoints.append, checkpoints[0])
    assert np.array_equal(np.vstack(blocks), expected)


def test_storage_error_stops_the_extraction():
    def raise_error(_):
        raise OSError("No space left")

    for row_count in (10, 1000):
        checkpoint = ExtractionCheckpoint()
        with pytest.raises(OSError, match="No space left"):
            store_rows(row_count, raise_error, pytest.fail, checkpoint)
        assert checkpoint.row_count <= 128


def test_slow_extractor_is_checkpointed_before_its_chunk_is_full(monkeypatch):
    monkeypatch.setattr(extraction, "MAX_COMPUTE_SECONDS", -1)
    blocks, checkpoints = [], []
    store_rows(5, blocks.append, checkpoints.append)
    assert [checkpoint.row_count for checkpoint in checkpoints] == [1, 2, 3]
    assert np.array_equal(np.vstack(blocks), np.arange(5)[:, None] + np.arange(6))


def test_invalid_baseline_is_rejected():
    with pytest.raises(InputError, match="'a' has the value nan"):
        extract_baseline(ArrayExtractor({"a": [[np.nan]]}), ["a"])
    with pytest.raises(InputError, match="2 rows; expected 1"):
        extract_baseline(ArrayExtractor({"a": [0, 0]}), ["a"])


def test_stored_summary_without_rate_parses():
    summary = {"architecture": "c3d", "layers": ["a", "b"], "frame_sizes": [112], "top1": 0.5}
    spec = FeatureSpec.from_summary(summary)
    assert (spec.rate, spec.resolve_layers(["b", "a"])) == (1, ["a", "b"])
