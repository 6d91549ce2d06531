"""Motion energy, against pymoten and against stimuli with known parameters."""

from fractions import Fraction

import numpy as np
import pytest

from cinevox_science import extract_features
from cinevox_science.features.extractor import ExtractionCheckpoint, Media
from cinevox_science.features.motion_energy import MotionEnergyExtractor
from cinevox_science.formats.video import DECODING_VERSION, probe_video
from tests.support import motion_reference as reference
from tests.support.data import PublicData
from tests.support.videos import generate_texture, write_video

PARAMETERS = reference.list_unit_parameters()
Y, X = np.mgrid[0:1:96j, 0:1:96j]


def write_lossless_video(path, frames, rate, times=None):
    return write_video(path, frames, rate, times=times, codec="ffv1", pixel_format="bgr0")


def extract_rows(path):
    (layers,) = extract_features(path, "motion-energy").values.values()
    return np.hstack([*layers.values()])


def convert_to_frame(lightness):
    """Convert L* above 8 to uint8 sRGB."""
    levels = 1.055 * (((lightness + 16) / 116) ** 3) ** (1 / 2.4) - 0.055
    return np.dstack([np.round(255 * levels).astype(np.uint8)] * 3)


def test_every_filter_type_matches_pymoten(tmp_path):
    source = PublicData() / "videos" / "bikes.mp4"
    frames = reference.read_frames(source, 180)
    actual = extract_rows(write_lossless_video(tmp_path / "a.mkv", frames, 15))
    expected = reference.ReferencePyramid(15, mask_threshold=0).compute_rows(frames, stride=7)
    assert actual.shape == (12, 6555)
    assert reference.correlate_columns(actual[:, ::7], expected).min() >= 0.99
    # The weights of the color channels differ in the fourth decimal.
    assert np.abs(actual[:, ::7] - expected).max() < 0.05


@pytest.mark.parametrize(
    ("spatial_frequency", "temporal_frequency", "direction"),
    [(8, 2, 0), (16, 4, 90), (32, 2, 225), (16, 4, 315), (8, 0, 135)],
)
def test_drifting_grating_drives_the_unit_with_its_parameters(
    spatial_frequency, temporal_frequency, direction
):
    """Directions are counterclockwise on the screen, and the grating is in the top right."""
    angle, extractor = np.radians(direction), MotionEnergyExtractor()
    distances = X * np.cos(angle) - Y * np.sin(angle)
    window = np.exp(-((np.hypot(X - 0.7625, Y - 0.2375) / 0.25) ** 2))
    frames = []
    for time in np.arange(180) / 60:
        grating = np.cos(2 * np.pi * (spatial_frequency * distances - temporal_frequency * time))
        frames.append((convert_to_frame(50 + 20 * window * grating), time, time + 1 / 60))
    (layers,) = extractor.iter_rows(frames, 3, range(1, 2))
    values = np.hstack([*layers.values()])[0]
    index = np.where(PARAMETERS[:, 3] > 0, values, 0).argmax()
    x, y, size, *actual = PARAMETERS[index]
    assert actual == [spatial_frequency, temporal_frequency, direction]
    assert (x, y) == pytest.approx((0.7625, 0.2375))
    # The window's mean under the unit's envelope attenuates the amplitude.
    expected = 20 / (1 + 2 * (size / 0.25) ** 2)
    assert 0.1 * np.expm1(values[index]) == pytest.approx(expected, rel=0.03)


def test_frame_rate_does_not_change_the_features(tmp_path):
    """A 1/f texture moves on a curve, and is sampled at the middle of each frame's display."""
    rng = np.random.default_rng(0)
    u, v = np.fft.rfftfreq(96), np.fft.fftfreq(96)[:, None]
    spectrum = np.fft.rfft2(rng.normal(size=(96, 96))) / (np.hypot(u, v) + 0.02)
    spectrum *= 10 / np.fft.irfft2(spectrum).std()

    def extract_at(name, rate, edges, is_variable=False):
        times = (edges[1:] + edges[:-1]) / 2
        shifts = [np.exp(-2j * np.pi * 8 * (u * np.sin(1.5 * t) + v * np.cos(t))) for t in times]
        frames = [convert_to_frame(50 + np.fft.irfft2(spectrum * s).clip(-40, 40)) for s in shifts]
        path = write_lossless_video(tmp_path / name, frames, rate, edges if is_variable else None)
        return extract_rows(path)[1:4]

    expected = extract_at("60.mkv", 60, np.arange(271) / 60)
    variable_edges = np.cumsum([0, *rng.choice([0.016, 0.033, 0.05], 150)])
    for actual in (
        extract_at("24.mkv", 24, np.arange(109) / 24),
        extract_at("29.97.mkv", Fraction(30000, 1001), np.arange(136) * 1.001 / 30),
        extract_at("variable.mkv", 30, variable_edges, is_variable=True),
    ):
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.998
        assert np.abs(actual - expected).mean() < 0.03


def test_only_changes_inside_the_video_cause_transients(tmp_path):
    """A flash at 2.5 s interrupts a gray screen, and the video ends after 4.2 s."""
    frames = np.full((105, 32, 48, 3), 128, np.uint8)
    frames[62] = 255
    features = extract_features(
        write_lossless_video(tmp_path / "a.mkv", frames, 25), "motion-energy"
    )
    deviations = np.hstack([v - features.baseline[n] for n, v in features.values["a.mkv"].items()])
    assert (features.rate, features.offset) == (1, 0.5)
    assert (np.abs(deviations).max(1) > 1e-3).tolist() == [False, False, True, False, False]

    still = extract_rows(write_lossless_video(tmp_path / "b.mkv", generate_texture(1) * 3, 1))
    np.testing.assert_allclose(still, still[[1, 1, 1]], atol=1e-3)
    black = extract_rows(write_lossless_video(tmp_path / "c.mkv", 0 * frames[:1], 25))
    np.testing.assert_allclose(black, np.zeros((1, 6555)), atol=1e-3)


def test_rounding_noise_has_far_less_variance_than_visible_motion():
    """Without the floor, the two would have the same variance."""
    rng, extractor = np.random.default_rng(0), MotionEnergyExtractor()

    def compute_std(level_count):
        levels = 128 + rng.integers(level_count, size=(120, 96, 96, 1), dtype=np.uint8)
        frames = [(x.repeat(3, 2), i / 24, (i + 1) / 24) for i, x in enumerate(levels)]
        return np.vstack([r["sf32"] for r in extractor.iter_rows(frames, 5, range(5))]).std(0)

    assert np.median(compute_std(2)) < np.median(compute_std(100)) / 4


def test_resumed_extraction_gives_the_same_rows(tmp_path):
    path = write_video(tmp_path / "a.mp4", generate_texture(130), Fraction(30000, 1001))
    media, extractor = (
        Media(path, probe_video(path).duration, DECODING_VERSION),
        MotionEnergyExtractor(),
    )
    expected = extract_rows(path)
    for row_count in (1, 4, 5):
        checkpoint = ExtractionCheckpoint(row_count)
        rows = [np.hstack([*row.values()]) for row in extractor.iter_chunks(media, checkpoint)]
        np.testing.assert_allclose(np.vstack([expected[:row_count], *rows]), expected, atol=1e-4)
        assert checkpoint.row_count == 5
