"""User-supplied features: file formats, resampling, column scaling and declared clips."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io

from cinevox_science import EncodingModel, FeatureSet, InputError, load_features, load_recording
from cinevox_science.analyses.basis import reduce_features
from cinevox_science.encoding.hemodynamics import FeatureScores, Hemodynamics, build_design_matrix
from cinevox_science.encoding.reduction import project_features
from cinevox_science.timing.copies import find_copies
from cinevox_science.timing.holdout import check_held_out, find_shared_spans
from cinevox_science.timing.runs import Event
from tests.support.simulation import simulate_bold

pytestmark = pytest.mark.filterwarnings("ignore:film")

VALUES = np.random.default_rng(0).normal(size=(30, 3)).round(4)
NAMES = ("Volume", "x", "Größe")
FRAME = pd.DataFrame(VALUES, columns=NAMES)
ANNOTATIONS = "onset,duration,who,level\n2,4,Ann,1.5\n4,6,Bo,2\n20,2,n/a,3\n"


def load_film(file, duration=30, rate=1, **options):
    return load_features({"film": file}, {"film": duration}, rate, **options)


def get_values(features, name="film"):
    return features.values[name]["features"]


def load_text(tmp_path, text, **options):
    (tmp_path / "table").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_film(tmp_path / "table", **options)


def convolve_features(features, duration, name="film"):
    values = get_values(features, name)
    scores = FeatureScores({name: values}, 0 * values[:1], features.offset, features.rate)
    events, times = [Event(name, 0, 0, duration)], np.arange(0, duration, 1.3)
    return build_design_matrix([scores], events, times, Hemodynamics())


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["group/x"] = VALUES


@pytest.mark.parametrize(
    ("filename", "write_file", "names"),
    [
        ("a.npy", lambda p: np.save(p, VALUES.T), ()),
        ("a.npz", lambda p: np.savez_compressed(p, x=VALUES, rate=1), ()),
        ("a.mat", lambda p: scipy.io.savemat(p, {"x": VALUES.T}), ()),
        ("a.h5", write_hdf5, ()),
        ("a.txt", lambda p: np.savetxt(p, VALUES), ()),
        ("a.txt", lambda p: np.savetxt(p, VALUES.T), ()),
        ("a.txt", lambda p: np.savetxt(p, VALUES, header=" ".join(NAMES), encoding="utf8"), NAMES),
        ("a.csv", pd.DataFrame(VALUES).to_csv, ()),
        ("a.csv", lambda p: pd.DataFrame(VALUES).to_csv(p, index=False), ()),
        (
            "a.csv",
            lambda p: pd.DataFrame(VALUES, columns=[7, 12, 40]).to_csv(p, index=False),
            ("7", "12", "40"),
        ),
        ("a.csv.gz", FRAME.to_csv, NAMES),
        ("a.csv", FRAME.T.to_csv, NAMES),
        ("a.csv", lambda p: FRAME.T.to_csv(p, header=False), NAMES),
        ("a.csv", lambda p: FRAME.to_csv(p, index_label=False), NAMES),
        ("a.tsv", lambda p: FRAME.to_csv(p, sep="\t", index_label="Time (s)"), NAMES),
        ("a.csv", lambda p: FRAME.to_csv(p, sep=";", decimal=",", encoding="utf-8-sig"), NAMES),
        ("a.csv", lambda p: p.write_text(f"Ratings,,\n\n{FRAME.to_csv(index=False)},,\n"), NAMES),
    ],
)
def test_file_gives_the_clean_values(tmp_path, filename, write_file, names):
    write_file(tmp_path / filename)
    features = load_film(tmp_path / filename)
    np.testing.assert_array_equal(get_values(features), VALUES.astype("f4"))
    assert (features.columns, features.rate, features.offset) == (names, 1, 0.5)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n" + "1,2\n" * 33, {}, "33 rows at rate=1 span 33 s, but the stimulus lasts 30 s"),
        ("a,b\n" + "1,2\n" * 30, {"rate": None}, "`rate`, in rows per second, is required"),
        ("a,b\n1,\n" + "1,2\n" * 29, {}, r"Line 2, column 'b' .* missing value \(NaN\)"),
        ("a\nnan\n" + "1\n" * 29, {}, r"Line 2, column 'a' .* missing value \(NaN\)"),
        ("a,b\n1,2\n1,oops\n" + "1,2\n" * 28, {}, "Line 3, column 'b' .* 'oops'"),
        ("a,b\n1,2\n,\n" + "1,2\n" * 28, {}, "Line 3 .* only missing values"),
        ("a\tb\n1\t1,200\n" + "1\t900\n" * 29, {}, "may separate thousands"),
        ("a;b\n0,5;1.200\n" + "1;2.900\n" * 29, {}, "may separate thousands"),
        (ANNOTATIONS + "3,1,ann,1\n", {}, "has both 'Ann' and 'ann'"),
        ("a,a\n" + "1,2\n" * 30, {}, "several columns named 'a'"),
        ("time,a\n0,1\n1,1\n2,1\n9,1\n", {}, "steps from 2 to 9 at line 5"),
        (ANNOTATIONS + "2000,500,Ann,1\n", {}, "Line 5 .* onset 2000 .* lasts from 0 to 30 s"),
        (ANNOTATIONS + "3,1,Ann,n/a\n", {}, "Line 5, column 'level'"),
        (ANNOTATIONS, {"columns": ["what"]}, "no column 'what'"),
        (ANNOTATIONS.encode("utf-16"), {}, "UTF-8"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, text, **options)


def test_annotations_match_their_exact_convolution(tmp_path):
    features = load_text(tmp_path, ANNOTATIONS + "12.3,0.1,Ann,-8\n15.2,0,Bo,0\n", rate=None)
    assert features.columns == ("who=Ann", "who=Bo", "level")
    exact = np.zeros((3000, 3))
    for start, stop, row in [
        (200, 600, [1, 0, 1.5]),
        (400, 1000, [0, 1, 2]),
        (2000, 2200, [0, 0, 3]),
        (1230, 1240, [1, 0, -8]),
        (1520, 1521, [0, 100, 0]),
    ]:
        exact[start:stop] += row
    expected = convolve_features(FeatureSet({"film": exact}, 100), 30)
    assert np.abs((convolve_features(features, 30) - expected) / expected.max(0)).max() < 0.01


def test_categories_are_merged_and_other_columns_must_match():
    tables = {
        "a": pd.DataFrame({"onset": [2], "duration": 4, "who": "Ann", "level": 3}),
        "b": pd.DataFrame({"level": [5], "who": "Bo", "onset": 2, "duration": 4}),
        "empty": pd.DataFrame(columns=["onset", "duration", "who", "level"]),
    }
    durations = dict.fromkeys([*tables, "c"], 10)
    features = load_features(tables, durations)
    assert features.columns == ("level", "who=Ann", "who=Bo")
    rows = [get_values(features, name)[8] for name in tables]
    np.testing.assert_allclose(rows, [[3, 1, 0], [5, 0, 1], [0, 0, 0]], atol=1e-6)
    later = load_features({"c": tables["a"].assign(who="Cy")}, durations, like=features)
    np.testing.assert_allclose(get_values(later, "c")[8], [3, 0, 0], atol=1e-6)
    for table, message in (
        (
            tables["a"].rename(columns={"level": "gain"}),
            "only 'a' has 'level', and only 'c' has 'gain'",
        ),
        (tables["a"].assign(who=7), "'who' is categorical in 'a' and numeric in 'c'"),
        (tables["a"].assign(who="ANN"), "spelled differently"),
        (np.ones((10, 3)), "'c' has 3 unnamed columns"),
    ):
        with pytest.raises(InputError, match=message):
            load_features({**tables, "c": table}, durations, 1)


@pytest.mark.parametrize("rate", [10, 29.97, 200])
def test_resampling_does_not_alias_or_delay(rate):
    """Decimation to 2 Hz would turn the fast columns into the slow one, at full amplitude."""
    times = (np.arange(round(200 * rate)) + 0.5) / rate
    values = np.sin(2 * np.pi * np.outer(times, [0.05, 1.95, 2.05, 4.05]))
    features = load_film(values, 200, rate)
    resampled, expected = get_values(features)[2:-2], np.sin(np.pi * 0.05 * np.arange(2, 398))
    assert np.abs(resampled[:, 0] - expected).max() < 0.003
    assert np.abs(resampled[:, 1:]).max() < 0.002


def test_different_rates_and_offsets_give_one_regressor():
    def sample_signal(rate, offset):
        return np.sin(0.4 * (np.arange(round(60 * rate)) / rate + offset)) + 2

    rates = {"slow": 1, "fast": 25}
    files = {name: sample_signal(rate, 0.5 / rate) for name, rate in rates.items()}
    features = load_features(files, dict.fromkeys(rates, 60), rates)
    expected = convolve_features(FeatureSet({"film": files["fast"]}, 25), 60)
    shifted = load_film(sample_signal(4, -1), 60, 4, offset=-1)
    for actual in (
        *(convolve_features(features, 60, n) for n in rates),
        convolve_features(shifted, 60),
    ):
        np.testing.assert_allclose(actual, expected, atol=0.02)


def test_convolved_rows_belong_to_their_volumes():
    scores = FeatureScores({"film": VALUES}, np.zeros((1, 3)), offset=0.75, rate=1 / 1.5)
    events, times = [Event("film", 3, 0, 45)], np.arange(35) * 1.5
    design = build_design_matrix([scores], events, times, Hemodynamics(is_convolved=True))
    np.testing.assert_allclose(design, np.pad(VALUES, ((2, 3), (0, 0))), atol=1e-6)


@pytest.mark.parametrize("row_count", [8, 400])
def test_reduction_keeps_every_column_in_any_unit(row_count):
    """An indicator keeps its variance, down to 1 / 12, and no unit changes the scores."""
    rng = np.random.default_rng(1)
    indicators = np.arange(row_count)[:, None] < [1, row_count // 2]
    values = np.hstack([indicators, rng.normal(size=(row_count, 9)), np.ones((row_count, 1))])
    grams = []
    for units in (1, np.logspace(-12, 12, 12)):
        features = FeatureSet({"film": values * units})
        reduction = reduce_features(
            features, [("film", 0, row_count)], variance=0.9, scaling="layer"
        )
        assert reduction.components == min(11, row_count - 1)
        scores = reduction.scores[:-1]
        np.testing.assert_allclose(
            project_features(reduction.basis, [features.values["film"]])[0], scores, atol=1e-4
        )
        grams.append(scores @ scores.T)
    centered = (values - values.mean(0))[:, :-1]
    variances = np.abs(centered).mean(0) ** 2 / centered.var(0) / 4
    np.testing.assert_allclose(variances[:2], indicators.var(0))
    scaled = centered / centered.std(0) * np.sqrt(np.maximum(variances, 1 / 12))
    expected = scaled @ scaled.T / scaled.var(0, ddof=1).sum()
    np.testing.assert_allclose(grams, [expected] * 2, atol=1e-3)


def load_run(name, responses, clips):
    durations, shared_clips = {name: len(responses)}, {name: clips}
    return load_recording(
        responses, "s", video=name, durations=durations, tr=1, shared_clips=shared_clips
    )


def test_declared_clips_match_by_name_and_clip_time():
    a, b, c = (
        load_run(name, np.random.default_rng(seed).normal(size=(100, 2)), clips)
        for seed, (name, clips) in enumerate(
            {
                "a": [{"name": "end", "onset": 70, "duration": 30}],
                "b": [{"name": "end", "onset": 5, "duration": 20, "start": 10}],
                "c": [{"name": "other", "onset": 70, "duration": 30}],
            }.items()
        )
    )
    (copy,) = find_copies([a.run, b.run, c.run])
    assert (copy.interval.video, copy.source, copy.lag) == ("b", "a", 75)
    assert find_shared_spans([a.select_span(stop=90).run], [b.run, c.run]) == [[(5, 15)], []]
    check_held_out([a.select_span(stop=80).run], [b.run])
    with pytest.raises(InputError, match=r"seconds 80 to 100 of video a.* shared clip 'end'"):
        check_held_out([a.run], [b.run])


def test_saved_model_keeps_its_clips_and_columns(tmp_path):
    rng, clip = np.random.default_rng(2), {"name": "end", "onset": 190, "duration": 10}
    values = {name: rng.normal(size=(200, 2)) for name in "ab"}
    a, b = (
        load_run(name, simulate_bold(x, np.arange(200) - 0.5, 5), [clip])
        for name, x in values.items()
    )
    scaled = {name: x * [1e6, 1e-3] for name, x in values.items()}
    features = FeatureSet(scaled, columns=["area", "speed"])
    EncodingModel(hrf_peak=5).fit(features, a).save(tmp_path / "model")
    model = EncodingModel.load(tmp_path / "model")
    evaluation = model.evaluate(features, b)
    assert evaluation.r.min() > 0.99
    assert any("Its 10 volumes" in note for note in evaluation.notes)
    with pytest.raises(InputError, match="speed"):
        model.predict(FeatureSet(scaled, columns=["speed", "area"]), "b")
