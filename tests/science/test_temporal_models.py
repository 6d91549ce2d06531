"""Video and speech models under `hf:`."""

import tracemalloc
from itertools import islice

import av
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from cinevox_science import extract_features
from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.extraction import extract_baseline
from cinevox_science.features.extractor import ExtractionCheckpoint, Media
from cinevox_science.features.transformers import blocks, speech, video
from cinevox_science.features.transformers.windows import iter_windows
from cinevox_science.formats.video import DECODING_VERSION
from tests.support.plain_temporal import compute_relative_error, run_speech_loop, run_video_loop
from tests.support.sounds import write_sound
from tests.support.tiny_temporal import (
    DIMENSIONS,
    extract_rows,
    list_changed_rows,
    load_extractor,
    save_model,
    use_offline_cache,
)
from tests.support.videos import generate_texture, write_video

FRAME_RATES = {"vjepa2": 16, "xclip": 8, "videomae": 16, "vivit": 16, "timesformer": 8}
SPEECH_TYPES = (
    *("whisper", "wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio"),
    *("unispeech", "unispeech-sat"),
)
LAYERS = ("block1", "block3")
TOLERANCE = 0.02


def build_model_files(model_type):
    """Return a small configuration and its processor."""
    options = DIMENSIONS | {"intermediate_size": 32}
    geometry = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    if model_type == "whisper":
        options = {"d_model": 24, "encoder_layers": 3, "decoder_layers": 1, "init_std": 0.2}
        options |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_source_positions": 150}
        processor = transformers.WhisperFeatureExtractor(chunk_length=3)
    elif model_type in SPEECH_TYPES:
        options |= {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
        options |= {"num_conv_pos_embeddings": 4, "initializer_range": 0.2}
        processor = transformers.Wav2Vec2FeatureExtractor()
    elif model_type == "vjepa2":
        options = DIMENSIONS | {"crop_size": 30, "patch_size": 6, "frames_per_clip": 32}
        options |= {"pred_hidden_size": 24, "pred_num_hidden_layers": 3}
        processor = transformers.VJEPA2VideoProcessor(crop_size=30)
    elif model_type == "xclip":
        vision = options | {"image_size": 32, "patch_size": 4, "mit_hidden_size": 8}
        text = options | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
        options = {"vision_config": vision, "text_config": text, "projection_dim": 8}
        processor = transformers.VideoMAEImageProcessor(**geometry)
    else:
        options |= {"image_size": 32, "patch_size": 4}
        options |= {"tubelet_size": [2, 4, 4]} if model_type == "vivit" else {}
        class_name = {"videomae": "VideoMAE"}.get(model_type, model_type.title())
        processor = getattr(transformers, f"{class_name}VideoProcessor")(**geometry)
    return transformers.AutoConfig.for_model(model_type, **options), processor


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture
def get_model(cache_directory, monkeypatch):
    """Return a function that gives the directory of the model `hf:tests/MODEL_TYPE`."""
    use_offline_cache(monkeypatch, cache_directory)

    def get_directory(model_type):
        directory = next(cache_directory.glob(f"models--tests--{model_type}/snapshots/*"), None)
        return directory or save_model(cache_directory, model_type, *build_model_files(model_type))

    return get_directory


def generate_sound(duration):
    """Generate noisy tones at 16 kHz whose pitch and level change every 10 ms."""
    rng, count = np.random.default_rng(0), round(duration * 16_000)
    pitches, levels = rng.uniform([200, 0.1], [3000, 0.5], (count // 160, 2)).repeat(160, 0).T
    tones = np.sin(2 * np.pi * np.cumsum(pitches) / 16_000)
    return (levels * (tones + rng.normal(0, 0.1, count))).astype(np.float32)


def write_sound_media(path, samples):
    path = write_sound(path.with_suffix(".wav"), samples, "pcm_f32le", 16_000)
    return Media(path, len(samples) / 16_000, DECODING_VERSION)


def write_video_media(path, frames):
    path = write_video(path.with_suffix(".mov"), frames, 25, codec="png", pixel_format="rgb24")
    return Media(path, len(frames) / 25, DECODING_VERSION)


def write_media(path, model_type, duration, changed_interval=(0, 0)):
    """Write a sound or a video, with different content during `changed_interval` (seconds)."""
    if model_type in SPEECH_TYPES:
        samples = generate_sound(duration)
        samples[slice(*(round(time * 16_000) for time in changed_interval))] = 0.9
        return write_sound_media(path, samples)
    frames = np.array(generate_texture(round(duration * 25)))[:, ::2, ::2].copy()
    frames[slice(*(round(time * 25) for time in changed_interval))] = 255
    return write_video_media(path, frames)


@pytest.mark.parametrize("model_type", FRAME_RATES)
def test_video_architecture_matches_plain_loop(get_model, tmp_path, model_type):
    directory, media = get_model(model_type), write_media(tmp_path / "film", model_type, 3)
    expected = run_video_loop(directory, media.path, LAYERS, FRAME_RATES[model_type])
    actual = extract_rows(load_extractor(f"hf:tests/{model_type}", layers=LAYERS), media)
    assert compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize(("pooling", "grid_size"), [("cls", 0), ("mean", 1), ("none", 8)])
def test_video_pooling_matches_plain_loop(get_model, tmp_path, pooling, grid_size):
    directory, media = get_model("xclip"), write_media(tmp_path / "film", "xclip", 1)
    expected = run_video_loop(directory, media.path, LAYERS, 8, grid_size)
    extractor = load_extractor("hf:tests/xclip", layers=LAYERS, pooling=pooling)
    assert compute_relative_error(extract_rows(extractor, media), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "pooling"), [*((name, "mean") for name in SPEECH_TYPES), ("whisper", "max")]
)
def test_speech_architecture_matches_plain_loop(get_model, tmp_path, model_type, pooling):
    samples, reduce = generate_sound(4.3), torch.amax if pooling == "max" else torch.mean
    expected = run_speech_loop(get_model(model_type), samples, LAYERS, reduce)
    extractor = load_extractor(f"hf:tests/{model_type}", layers=LAYERS, pooling=pooling)
    actual = extract_rows(extractor, write_sound_media(tmp_path / "sound", samples))
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("repository", "duration"),
    [
        ("openai/whisper-tiny", 1),
        pytest.param("openai/whisper-tiny", 5, marks=pytest.mark.long),
        pytest.param("facebook/wav2vec2-base-960h", 5, marks=pytest.mark.long),
    ],
)
def test_pretrained_speech_model_matches_plain_loop(tmp_path, repository, duration):
    samples = generate_sound(duration)
    path = write_sound_media(tmp_path / "sound", samples).path
    actual = extract_features(path, f"hf:{repository}").values[path.name]
    assert len(actual) == 4
    assert compute_relative_error(actual, run_speech_loop(repository, samples, actual)) < TOLERANCE


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("repository", "rate", "start_row"),
    [("microsoft/xclip-base-patch32", 8, 1), ("facebook/vjepa2-vitl-fpc64-256", 16, 3)],
)
def test_pretrained_video_model_matches_plain_loop(
    public_data, tmp_path, repository, rate, start_row
):
    """V-JEPA 2 computes only the first row whose window is full: one takes minutes on a CPU."""
    with av.open(str(public_data / "videos" / "chaplin.mp4")) as container:
        frames = [
            frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), 100)
        ]
    media = write_video_media(tmp_path / "film", frames)
    actual = extract_rows(load_extractor(f"hf:{repository}", "fast"), media, start_row)
    expected = run_video_loop(repository, media.path, actual, rate, start_row=start_row)
    print(f"Relative error: {(error := compute_relative_error(actual, expected)):.3%}")
    assert len(actual) == 4
    assert error < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "last_seconds"),
    [("vjepa2", 0.04), ("xclip", 0.08), ("whisper", 0.002), ("wav2vec2", 0.002)],
)
def test_window_ends_with_its_row(get_model, tmp_path, model_type, last_seconds):
    get_model(model_type)
    extractor = load_extractor(f"hf:tests/{model_type}")
    rows, later_rows, earlier_rows = (
        extract_rows(extractor, write_media(tmp_path / str(index), model_type, 3, interval))
        for index, interval in enumerate([(0, 0), (2, 3), (2 - last_seconds, 2)])
    )
    assert list_changed_rows(rows, later_rows) == [2]
    assert list_changed_rows(rows, earlier_rows)[0] == 1


@pytest.mark.parametrize("model_type", ["vjepa2", "xclip"])
def test_frames_are_centered_on_declared_time(get_model, tmp_path, model_type):
    get_model(model_type)
    network = f"hf:tests/{model_type}"
    spec, extractor = registry.get_built_in_spec(network), load_extractor(network)
    frames = [np.full((32, 32, 3), index, np.uint8) for index in range(75)]
    rate = FRAME_RATES[model_type]
    samples = extractor.iter_samples(write_video_media(tmp_path / "clock", frames), 0, 3 * rate)
    display_midpoints = (np.concatenate(list(samples))[:, 0, 0, 0] + 0.5) / 25
    declared_times = spec.get_row_offset("mean") + np.arange(3) / spec.rate
    assert display_midpoints.reshape(3, rate).mean(1) == pytest.approx(declared_times, abs=0.005)
    assert f"{rate} Hz" in spec.description


@pytest.mark.parametrize("model_type", ["vjepa2", "whisper", "wav2vec2"])
def test_event_changes_its_own_row_most(get_model, tmp_path, model_type):
    get_model(model_type)
    extractor = load_extractor(f"hf:tests/{model_type}", layers=("block1",))
    rows, early_rows, late_rows = (
        extract_rows(extractor, write_media(tmp_path / str(index), model_type, 3, interval))
        for index, interval in enumerate([(0, 0), (1, 1.2), (1.8, 2)])
    )
    for changed_rows in (early_rows, late_rows):
        assert np.linalg.norm(changed_rows["block1"] - rows["block1"], axis=1).argmax() == 1


@pytest.mark.parametrize("model_type", ["vjepa2", "xclip", "wav2vec2"])
def test_resumed_rows_are_identical(get_model, run_with_threads, tmp_path, model_type):
    get_model(model_type)
    extractor = load_extractor(f"hf:tests/{model_type}", layers=("block2",))
    media = write_media(tmp_path / "media", model_type, 3.04)
    expected = run_with_threads(2, lambda: extract_rows(extractor, media))["block2"]
    assert len(expected) == 4
    for start_row in (1, 3):
        actual = extract_rows(extractor, media, start_row)["block2"]
        np.testing.assert_array_equal(actual, expected[start_row:])
    assert not list(extractor.iter_chunks(media, ExtractionCheckpoint(4)))


@pytest.mark.parametrize("frame_count", [1, 51, 100])
def test_gray_video_equals_baseline(get_model, tmp_path, frame_count):
    get_model("vjepa2")
    extractor = load_extractor("hf:tests/vjepa2", layers=("block3",))
    media = write_video_media(tmp_path / "gray", np.full((frame_count, 32, 40, 3), 128, np.uint8))
    rows = extract_rows(extractor, media)["block3"]
    expected = extract_baseline(extractor, ["block3"])["block3"].repeat(len(rows), 0)
    assert len(rows) == -(-frame_count // 25)
    np.testing.assert_allclose(rows, expected, atol=0.01 * np.abs(expected).max())


def test_silence_equals_baseline_and_takes_constant_memory(get_model, tmp_path):
    get_model("wav2vec2")
    extractor = load_extractor("hf:tests/wav2vec2", layers=("block3",))
    samples = np.pad(generate_sound(1), (0, 599 * 16_000))
    media = write_sound_media(tmp_path / "sound", samples)
    tracemalloc.start()
    try:
        rows = extract_rows(extractor, media)["block3"]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < samples.nbytes / 2
    baseline = extract_baseline(extractor, ["block3"])["block3"]
    np.testing.assert_allclose(rows[5:], baseline.repeat(595, 0), atol=1e-5)
    assert np.abs(rows[0] - baseline).max() > 0.1


@pytest.mark.parametrize("model_type", ["vjepa2", "xclip", "whisper", "wav2vec2"])
def test_only_requested_blocks_run(get_model, model_type):
    get_model(model_type)
    extractor, class_names = load_extractor(f"hf:tests/{model_type}", layers=("block2",)), []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: class_names.append(type(module).__name__)
    ):
        extractor.compute_baseline()
    block_suffixes = ("VJEPA2Layer", "EncoderLayer", "DecoderLayer", "Block")
    assert sum(name.endswith(block_suffixes) for name in class_names) == 2


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [
        *(("vjepa2", "float32"), ("xclip", "bfloat16")),
        *(("whisper", "bfloat16"), ("wav2vec2", "float32")),
    ],
)
def test_precision_selects_dtype(get_model, monkeypatch, tmp_path, model_type, dtype):
    """`dtype` is that of a CPU with bfloat16 instructions. A GPU uses float16."""
    get_model(model_type)
    network, media = f"hf:tests/{model_type}", write_media(tmp_path / "media", model_type, 1)
    monkeypatch.setattr(blocks, "get_fast_dtype", lambda: torch.bfloat16)
    extractors = {
        "float16" if torch.cuda.is_available() else dtype: load_extractor(network, "fast")
    }
    for module in (speech, video):
        monkeypatch.setattr(module, "select_fast_dtype", lambda *_, **__: torch.float16)
    extractors["float16"] = load_extractor(network, "fast")
    exact_extractor = load_extractor(network, "float32")
    assert exact_extractor.provenance.precisions == ("float32",)
    expected = extract_rows(exact_extractor, media)
    for name, extractor in extractors.items():
        assert extractor.provenance.precisions == (name,)
        assert compute_relative_error(extract_rows(extractor, media), expected) < TOLERANCE


def test_unsupported_models_are_rejected(get_model, cache_directory):
    config, processor = build_model_files("wav2vec2")
    options = DIMENSIONS | {"conv_dim": [4] * 13, "num_conv_pos_embedding_groups": 2}
    save_model(cache_directory, "sew", transformers.SEWConfig(**options), processor)
    config.conv_stride = [7, *config.conv_stride[1:]]
    save_model(cache_directory, "stride", config, processor)
    config, processor = build_model_files("videomae")
    save_model(cache_directory, "no-processor", config)
    config.image_size = 16
    save_model(cache_directory, "size", config, processor)
    for name, message in {
        "sew": "model_type='sew'; expected one of whisper",
        "stride": "35.7143 tokens per second",
        "no-processor": "no preprocessor configuration",
        "size": "frames of 32 pixels; the model expects 16",
    }.items():
        with pytest.raises(InputError, match=message):
            registry.get_built_in_spec(f"hf:tests/{name}")


@given(st.lists(st.integers(0, 12), min_size=1, max_size=8), st.integers(1, 5), st.integers(0, 6))
def test_windows_do_not_depend_on_blocks(block_sizes, hop_size, overlap):
    samples, size = np.arange(sum(block_sizes)), hop_size + overlap
    windows = iter_windows(np.split(samples, np.cumsum(block_sizes)), size, hop_size)
    starts = range(0, len(samples) - size + 1, hop_size)
    assert [list(window) for window in windows] == [list(range(i, i + size)) for i in starts]
