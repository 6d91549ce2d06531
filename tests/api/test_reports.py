"""Reports: the summary, the tables and the methods text. Data are simulated."""

import re
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from cinevox_api.reporting.formatting import (
    build_tables,
    format_percent,
    format_summary,
    shorten_labels,
)
from cinevox_api.reporting.methods import _list_distinct_titles, merge_sentences
from tests.support.spaces import PlantedSpaces

pytest_plugins = ["tests.support.browser_fixtures"]

DURATIONS = {"report-train": 150, "report-test": 80}
SUBJECTS = ("r1", "r2")
# 210 mm, less two margins of 15 mm, at 96 pixels an inch.
A4_CONTENT_PIXELS = 680


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.9,), "90%"),
        ((0.995,), "99.5%"),
        ((1,), "100%"),
        ((0.07,), "7%"),
        ((0.9996, 3), "99.96%"),
    ],
)
def test_percentage_is_not_rounded_to_another_setting(arguments, expected):
    assert format_percent(*arguments) == expected


def test_short_labels_keep_only_the_options_that_differ():
    labels = [
        "net (1 epoch, seed 0), layers b",
        "net (2 epochs, seed 0), layers b, pooled",
    ]
    expected = ["net (1 epoch, seed 0)", "net (2 epochs, seed 0), pooled"]
    assert list(shorten_labels(labels).values()) == expected
    assert shorten_labels(labels[:1]) == {labels[0]: labels[0]}


def test_sentence_that_some_subjects_lack_names_the_others():
    sentences = {
        "s1": ["First.", "Peak 4 s.", "Last."],
        "s2": ["First.", "Peak 6 s.", "Confounds.", "Last."],
        "s3": ["First.", "Peak 4 s.", "Last."],
    }
    assert merge_sentences(sentences) == (
        "First. Peak 4 s (in s1 and s3). Peak 6 s (in s2). Confounds (in s2). Last."
    )
    sentences = {"s1": ["Tested as by Shi et al. (2018). Corrected."], "s2": ["Not tested."]}
    assert merge_sentences(sentences) == (
        "Tested as by Shi et al. (2018) (in s1). Corrected (in s1). Not tested (in s2)."
    )


@pytest.mark.parametrize("p", [None, 0.2])
def test_p_across_voxels_is_never_shown(p):
    contrast = {"a": "V1", "b": "V2", "p": p, "p_voxels": 8.8e-77, "p_voxels_won": 1e-9}
    (table,) = build_tables([], {"contrasts": [contrast]})
    assert table.rows == [["V1", "V2", *(["0.2"] if p else [])]]
    assert (table.note is not None and "no test" in table.note) == (p is None)


def test_labels_are_words_and_keep_user_names():
    facts, labels = format_summary({"trw": {"median": 3.0}, "isc_by_subject": {"r": 0.5}})
    assert {labels[key]: value for key, value in facts.items()} == {
        "Temporal receptive window (s): Median": "3",
        "Intersubject correlation of: r": "0.5",
    }


@pytest.fixture(scope="session")
def results(embedded_server, tmp_path_factory):
    """Two models of two subjects, as a study fits them: the second is given the first's peak."""
    client, recordings = embedded_server.client, {}
    widths = {"wide": 300, "a_space_with_a_very_long_label": 2}
    planted = PlantedSpaces(DURATIONS, widths, np.repeat([[0.3, 1], [0, 1]], 6, 1))
    for video, seconds in DURATIONS.items():
        stimulus = client.create_stimulus(video, seconds)
        for label, space in planted.features.items():
            rows = space.values[video]["features"]
            client.upload_features(rows, video=stimulus, name=f"report-{label}", rate=1)
        for subject in SUBJECTS:
            responses = planted.simulate_responses(video, 0.5).astype(np.float32)
            run = client.upload_recording(responses, subject, video=stimulus, tr=1)
            recordings.setdefault(subject, []).append(run)
    np.save(atlas_path := tmp_path_factory.mktemp("atlas") / "atlas.npy", np.arange(12) // 6 + 1)
    atlas = client.upload_atlas(atlas_path, names=["7Networks_LH_DorsAttn_Post_Extra_Long_1", "B"])
    features = {label: f"uploaded:report-{label}" for label in widths}
    evaluations = {"single": [], "joint": []}
    for subject, (training, test) in recordings.items():
        options = {"network": features["wide"], "variance": 0.995, "ridge": "plain"}
        single = client.fit(recordings=[training], name=f"single, {subject}", **options)
        options = {"features": features, "hrf_peak": single.summary["hrf_peak"], "detrend": False}
        joint = client.fit(recordings=[training], name=f"joint, {subject}", **options)
        for label, model in (("single", single), ("joint", joint)):
            evaluations[label].append(client.evaluate(model=model, recordings=[test], atlas=atlas))
    comparison = client.compare(a=evaluations["joint"], b=evaluations["single"], atlas=atlas)
    return SimpleNamespace(evaluations=evaluations, comparison=comparison, joint=joint)


def get_paragraphs(client, result):
    methods = client.get(f"/results/{result.id}/description")["methods"]
    return dict(paragraph.split(". ", 1) for paragraph in methods.split("\n\n"))


def test_each_model_has_its_own_methods(embedded_server, results):
    paragraphs = get_paragraphs(embedded_server.client, results.comparison)
    single, joint = paragraphs["Model (single)"], paragraphs["Model (joint)"]
    for phrase in ("99.5% of the variance", "drift was removed", "moved from the canonical"):
        assert phrase in single and phrase not in joint
    for phrase in ("90% of the variance", "banded ridge", "selected for another model"):
        assert phrase in joint and phrase not in single


def test_peak_that_no_search_selected_is_described_as_given(embedded_server, results):
    fields = results.joint["provenance"]["parameters"]
    client, options = embedded_server.client, {"network": "uploaded:report-wide", "hrf_peak": 4.5}
    model = client.fit(recordings=fields["recordings"], name="given", **options)
    assert "given as 4.5 s, with no search" in get_paragraphs(client, model)["Model (given)"]


@pytest.mark.chromium_only
def test_report_opens_with_a_summary_and_prints_whole(browser, results, tmp_path):
    evaluations = results.evaluations
    path = results.comparison.report(tmp_path / "report.html", evaluations["joint"][:1])
    with closing(browser.create_context(path.as_uri())) as context:
        page = context.new_page()
        page.goto(path.as_uri())
        summary = page.locator("#summary")
        box = summary.bounding_box()
        assert box["y"] + box["height"] <= page.viewport_size["height"]
        header, *rows, _ = (
            row.locator("th, td").all_inner_texts() for row in summary.locator("tr").all()
        )
        assert [row[0] for row in rows] == list(SUBJECTS)
        for label, column in evaluations.items():
            assert [row[header.index(label)] for row in rows] == [
                f"{result.array('r').mean():.3f} ({(result.array('q') < 0.01).sum()})"
                for result in column
            ]
        captions = " ".join(summary.locator("figcaption").all_inner_texts())
        assert "joint against single" in captions and "median accuracy" in captions
        assert "Held-out accuracy" in captions and "Winning feature space" in captions

        page.emulate_media(media="print")
        page.set_viewport_size({"width": A4_CONTENT_PIXELS, "height": 1000})
        script = "tables => tables.map(table => table.getBoundingClientRect().right)"
        right_edges = page.locator("table:visible").evaluate_all(script)
        assert len(right_edges) == page.locator("table").count() > 4
        assert max(right_edges) <= A4_CONTENT_PIXELS + 0.5
        labels = page.locator("th, dt").all_text_contents()
        assert not [label for label in labels if re.search(r"^[^:]*_", label)]
        assert "Part of R²: wide" in labels and "p against the runner-up" in labels
        assert context.errors == []


def test_results_with_equal_titles_keep_separate_methods():
    titles = {"x": "Model", "y": "Model", "z": "Other"}
    results = [SimpleNamespace(id=id, title=title) for id, title in titles.items()]
    assert _list_distinct_titles(results) == ["“Model”, x", "“Model”, y", "“Other”"]
