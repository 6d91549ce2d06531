"""Color conversion, against the standards' formulas, FFmpeg and the frames of version 1."""

import hashlib
import platform

import av
import numpy as np
import pytest
from scipy.interpolate import CubicHermiteSpline

from cinevox_science import InputError
from cinevox_science.formats.video import DECODING_VERSION, probe_video, sample_frames
from cinevox_services.jobs.versions import get_current_version
from tests.support.videos import write_planes

# H.273 matrix codes, with the luma weights of red and blue.
BT709, UNSPECIFIED, BT601, SMPTE240, BT2020 = 1, 2, 6, 7, 9
LUMA_WEIGHTS = {
    BT709: (0.2126, 0.0722),
    BT601: (0.299, 0.114),
    SMPTE240: (0.212, 0.087),
    BT2020: (0.2627, 0.0593),
}
PQ, HLG = 16, 18
HDR_TAGS = {"colorspace": BT2020, "color_primaries": BT2020}
TOP_FIELD_FIRST = 2
# From ITU-R BT.2087.
BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)


def encode_yuv(rgb, matrix, bit_depth=8, is_full_range=False):
    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    luma = np.dot(rgb, [red_weight, 1 - red_weight - blue_weight, blue_weight])
    chroma = (rgb[2] - luma) / (2 - 2 * blue_weight), (rgb[0] - luma) / (2 - 2 * red_weight)
    scale = 2 ** (bit_depth - 8)
    ranges = [2**bit_depth - 1] * 3 if is_full_range else np.array([219, 224, 224]) * scale
    offsets = np.array([0 if is_full_range else 16, 128, 128]) * scale
    codes = np.round(np.array([luma, *chroma]) * ranges + offsets)
    return codes.astype(np.uint8 if bit_depth == 8 else np.uint16)


def write_color(path, yuv, size=(64, 32), **tags):
    width, height = size
    shapes = [(height, width), *[(height // 2, width // 2)] * 2]
    planes = [np.full(shape, code) for shape, code in zip(shapes, yuv, strict=True)]
    return write_planes(path, planes, "yuv420p" if yuv.itemsize == 1 else "yuv420p10le", **tags)


def write_hdr_color(path, signal, transfer):
    yuv = encode_yuv(signal, BT2020, 10)
    return write_color(path, yuv, **HDR_TAGS, color_trc=transfer)


def read_color(path, **options):
    return next(sample_frames(path, 1, 8, 1, **options))[4, 4].astype(int)


def encode_pq(luminance):
    power = (np.asarray(luminance) / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(luminance):
    """The inverse EOTF of ITU-R BT.2100, for a display of 1,000 cd/m²."""
    display_luminance = np.asarray(luminance) / 1000
    scene_luminance = display_luminance * np.dot(display_luminance, [0.2627, 0.6780, 0.0593]) ** (
        -1 / 6
    )
    highlights = 0.17883277 * np.log((12 * scene_luminance - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene_luminance <= 1 / 12, np.sqrt(3 * scene_luminance), highlights)


HDR_ENCODERS = {PQ: encode_pq, HLG: encode_hlg}
COLOR = np.array([200, 40, 90])


def test_jobs_use_the_current_decoding_version():
    assert get_current_version("features") == DECODING_VERSION


@pytest.mark.parametrize("matrix", list(LUMA_WEIGHTS))
@pytest.mark.parametrize("bit_depth", [8, 10])
@pytest.mark.parametrize("is_full_range", [False, True])
def test_tagged_matrix_and_range_are_applied(tmp_path, matrix, bit_depth, is_full_range):
    yuv = encode_yuv(COLOR / 255, matrix, bit_depth, is_full_range)
    for size in ((64, 32), (1280, 32)):
        tags = {"colorspace": matrix, "color_range": 1 + is_full_range}
        assert read_color(write_color(tmp_path / "a.mkv", yuv, size, **tags)) == pytest.approx(
            COLOR, abs=3
        )


@pytest.mark.parametrize(
    ("size", "matrix"),
    [((720, 576), BT601), ((1024, 576), BT601), ((960, 720), BT709), ((1280, 534), BT709)],
)
@pytest.mark.parametrize("options", [{}, {"codec": "rawvideo", "field_order": TOP_FIELD_FIRST}])
def test_untagged_matrix_depends_on_frame_size(tmp_path, size, matrix, options):
    path = write_color(tmp_path / "a.mkv", encode_yuv(COLOR / 255, matrix), size, **options)
    assert read_color(path) == pytest.approx(COLOR, abs=3)
    path = write_color(tmp_path / "a.mkv", encode_yuv(COLOR / 255, BT601), size, **options)
    assert read_color(path, decoding_version=1) == pytest.approx(COLOR, abs=3)


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize("color", [(20, 20, 20), (108, 108, 108), (170, 60, 90), (60, 150, 110)])
def test_hdr_below_the_knee_equals_its_sdr_source(tmp_path, transfer, color):
    """ITU-R BT.2408 maps SDR into HDR with white at 203 cd/m²."""
    luminance = 203 * BT709_TO_BT2020 @ (np.array(color) / 255) ** 2.4
    path = write_hdr_color(tmp_path / "a.mkv", HDR_ENCODERS[transfer](luminance), transfer)
    assert read_color(path) == pytest.approx(color, abs=2)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_achromatic_hdr_below_the_knee_matches_ffmpeg(tmp_path, transfer):
    luma = np.tile(np.linspace(64, 490, 32).astype(np.uint16), (32, 1))
    planes = [luma, *[np.full_like(luma, 512)] * 2]
    path = write_planes(tmp_path / "a.mkv", planes, "yuv444p10le", **HDR_TAGS, color_trc=transfer)
    with av.open(path) as container:
        frame = next(container.decode(video=0))
        expected = frame.to_ndarray(format="rgb24", dst_color_trc=BT709, dst_color_primaries=BT709)
    assert np.abs(next(sample_frames(path, 1, 32, 1)).astype(int) - expected).max() <= 3


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize("luminance", [120, 203, 400, 1000])
def test_hdr_highlights_follow_bt2390(tmp_path, transfer, luminance):
    peak, white = encode_pq(1000), encode_pq(203)
    knee = 1.5 * white - 0.5 * peak
    mapped_signal = CubicHermiteSpline([knee, peak], [knee, white], [1, 0])(encode_pq(luminance))
    sdr_codes = np.arange(256)
    expected = np.interp(mapped_signal, encode_pq(203 * (sdr_codes / 255) ** 2.4), sdr_codes)
    path = write_hdr_color(tmp_path / "a.mkv", HDR_ENCODERS[transfer]([luminance] * 3), transfer)
    assert read_color(path) == pytest.approx([expected] * 3, abs=1.5)


def test_hdr_clipping_preserves_hue(tmp_path):
    luminance = 4000 * BT709_TO_BT2020 @ [1, 0.5**2.4, 0.25**2.4]
    path = write_hdr_color(tmp_path / "a.mkv", encode_pq(luminance), PQ)
    assert read_color(path) == pytest.approx([255, 128, 64], abs=4)


@pytest.mark.parametrize("bit_depth", [8, 10])
@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("matrix", [BT709, BT2020])
def test_hdr_is_downscaled_with_its_matrix_and_range(tmp_path, bit_depth, is_full_range, matrix):
    color = np.array([170, 90, 110])
    signal = encode_hlg(203 * BT709_TO_BT2020 @ (color / 255) ** 2.4)
    tags = {**HDR_TAGS, "colorspace": matrix, "color_range": 1 + is_full_range, "color_trc": HLG}
    path = write_color(
        tmp_path / "a.mkv", encode_yuv(signal, matrix, bit_depth, is_full_range), **tags
    )
    assert read_color(path) == pytest.approx(color, abs=3)


def test_sdr_with_bt2020_primaries_is_converted(tmp_path):
    color = np.array([200, 80, 100])
    signal = (BT709_TO_BT2020 @ (color / 255) ** 2.4) ** (1 / 2.4)
    path = write_hdr_color(tmp_path / "a.mkv", signal, transfer=BT709)
    assert read_color(path) == pytest.approx(color, abs=2)


@pytest.mark.parametrize("height", [32, 34])
def test_chroma_of_interlaced_fields_is_not_mixed(tmp_path, height):
    fields = [encode_yuv(np.array(rgb) / 255, BT601) for rgb in (COLOR, COLOR[::-1])]
    rows = np.resize(fields, (height, 3))
    chroma = [np.tile(rows[: height // 2, [index]], height // 2) for index in (1, 2)]
    planes = [np.tile(rows[:, [0]], height), *chroma]
    path = write_planes(
        tmp_path / "a.mkv", planes, "yuv420p", "rawvideo", field_order=TOP_FIELD_FIRST
    )
    frame = next(sample_frames(path, 1, height, 1)).astype(int)
    assert frame[16:18, 16] == pytest.approx(np.array([COLOR, COLOR[::-1]]), abs=3)


def test_probe_rejects_unsupported_matrix(tmp_path):
    ictcp = 14
    path = write_color(tmp_path / "a.mkv", encode_yuv(COLOR / 255, BT709), colorspace=ictcp)
    with pytest.raises(InputError, match="matrix_coefficients=14"):
        probe_video(path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="FFmpeg's rounding depends on the CPU.")
@pytest.mark.parametrize(
    ("width", "bit_depth", "tags", "expected_digest"),
    [
        (64, 8, {}, "05b90bae4b0529a7"),
        (1280, 8, {}, "f25a79d8475122ee"),
        (1280, 8, {"colorspace": BT709}, "80400977cfa6e9fe"),
        (1280, 8, {"color_range": 2}, "de17fb3403498015"),
        (1280, 10, {}, "fe2cf11197b460e8"),
        (1280, 10, {**HDR_TAGS, "color_trc": PQ}, "7f3b41e90b53da6e"),
        (1280, 10, {**HDR_TAGS, "color_trc": HLG}, "7f3b41e90b53da6e"),
        (1280, 8, {"codec": "rawvideo", "field_order": TOP_FIELD_FIRST}, "4cf8a25690e061cf"),
    ],
)
def test_version_1_frames_are_unchanged(tmp_path, width, bit_depth, tags, expected_digest):
    """The digests are of the frames from the release with decoding version 1, on PyAV 18."""
    rng = np.random.RandomState(0)
    dtype, pixel_format = (np.uint8, "yuv420p") if bit_depth == 8 else (np.uint16, "yuv420p10le")
    shapes = [(32, width), *[(16, width // 2)] * 2]
    planes = [rng.randint(2**bit_depth, size=shape).astype(dtype) for shape in shapes]
    path = write_planes(tmp_path / "a.mkv", planes, pixel_format, **tags)
    frame = next(sample_frames(path, 1, 64, 1, decoding_version=1))
    assert hashlib.sha256(frame.tobytes()).hexdigest()[:16] == expected_digest
