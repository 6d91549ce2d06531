"""Titles and download names of results whose rows the tests insert."""

import itertools
import re
from dataclasses import asdict

import pytest

from cinevox_api.download_names import build_filename
from cinevox_science.features.spec import VGG16
from cinevox_services.db.models import Job, Reference, Result, Video, generate_id
from cinevox_services.deletion import delete_resource
from cinevox_services.errors import DependentsError
from cinevox_services.jobs.submission import JobSpec, get_or_create_job
from cinevox_services.naming import assign_title, backfill_naming, rename_resource
from cinevox_services.naming.notes import insert_video_names
from cinevox_services.schemas.analyses.model import ModelParameters

_counter = itertools.count()


@pytest.fixture
def session(backend):
    with backend.database.begin_write() as session:
        session.add(Result(id="vgg16", kind="network", title="vgg16", summary=asdict(VGG16)))
        yield session


def add_result(session, kind, input_ids, parameters, title="Task title", summary=None):
    index, summary = next(_counter), summary or {"subject": "s1"}
    result = Result(id=f"{kind}_{index}", kind=kind, title=title, summary=summary, created_at=index)
    result.provenance = {"parameters": parameters}
    session.add_all([result, *(Reference(dependent_id=result.id, input_id=i) for i in input_ids)])
    session.flush()
    assign_title(session, result)
    return result


def add_model(session, stop=None, **options):
    defaults = {"network": "vgg16", "frame_size": 224, "layers": list(VGG16.layers)}
    fields = defaults | options | {"recordings": [{"recording": "run", "stop": stop}]}
    return add_result(session, "model", ["vgg16"], ModelParameters(**fields).model_dump())


def add_evaluation(session, model):
    return add_result(session, "evaluation", [model.id], {"model": model.id})


def add_comparison(session, a, b):
    return add_result(session, "comparison", [a.id, b.id], {"a": [a.id], "b": [b.id]})


def test_default_title_states_each_option_that_is_not_the_default(session):
    for options, expected_suffix in (
        ({}, ""),
        ({"frame_size": 96, "variance": 0.995}, ", frame size 96, variance 0.995"),
        ({"layers": ["block4", "block5"]}, ", layers block4/block5"),
        ({"sampling": "point", "ridge": "plain"}, ", sampling point, ridge plain"),
        ({"hemodynamics": "delays", "detrend": False}, ", delays 3/4/5/6, no detrend"),
        ({"hrf_peak": 4, "per_layer": True}, ", HRF peak 4, layer by layer"),
    ):
        assert add_model(session, **options).title == f"Model of s1, vgg16{expected_suffix}"


def test_results_of_models_with_equal_options_are_distinguished_by_their_data(session):
    first_model = add_model(session, stop=100)
    a = add_evaluation(session, first_model)
    b = add_evaluation(session, add_model(session, stop=200))
    assert first_model.title == "Model of s1, vgg16 (run 0–100 s)"
    assert [a.title, b.title] == [f"Accuracy in s1, vgg16 (run 0–{n} s)" for n in (100, 200)]
    comparison = add_comparison(session, a, b)
    assert comparison.title == "vgg16 (run 0–100 s) against vgg16 (run 0–200 s) in s1"
    # Equal parameters give another result after new features are uploaded.
    assert add_model(session, stop=100).title == "Model of s1, vgg16 (run 0–100 s, no. 2)"
    rename_resource(session, first_model, "short, s1")
    assert (a.title, comparison.title) == ("Accuracy in s1, short", "short against vgg16 in s1")


def test_equal_names_are_qualified_and_keep_their_label(session):
    models = [add_model(session, frame_size=size) for size in (32, 64)]
    for model in models:
        rename_resource(session, model, "cnn, s1")
    assert [m.title for m in models] == ["cnn, s1 (frame size 32)", "cnn, s1 (frame size 64)"]
    evaluations = [add_evaluation(session, model) for model in models]
    assert evaluations[1].title == "Accuracy in s1, cnn (frame size 64)"
    assert evaluations[1].naming["models"][0]["label"] == "cnn"
    rename_resource(session, models[0], None)
    assert evaluations[1].title == "Accuracy in s1, cnn"


def test_other_kinds_get_the_label_in_place_of_the_network(session):
    model = add_model(session, frame_size=32)
    result = add_result(session, "other", [model.id], {"model": model.id}, "Other of s1, vgg16")
    assert result.title == "Other of s1, vgg16, frame size 32"


def test_stored_titles_are_kept_until_their_model_is_renamed(backend):
    with backend.database.begin_write() as session:
        evaluation = add_evaluation(session, model := add_model(session))
        model.title, evaluation.title = "Model of s1, vgg16", "Old title"
        model.naming = evaluation.naming = None
    backfill_naming(backend.database)
    with backend.database.begin_write() as session:
        model, evaluation = (session.get(Result, row.id) for row in (model, evaluation))
        assert add_model(session, stop=9).title == "Model of s1, vgg16 (run 0–9 s)"
        assert (model.title, evaluation.title) == ("Model of s1, vgg16", "Old title")
        assert evaluation.naming["models"][0]["id"] == model.id
        rename_resource(session, model, "cnn")
        assert evaluation.title == "Accuracy in s1, cnn"


def test_rejection_cites_the_requested_job_instead_of_its_dependencies(session):
    network = session.get(Result, "vgg16")
    features = JobSpec("features", "Extracting", {}, 1, ["vgg16"])
    basis = JobSpec("basis", "Reducing", {}, 1, [], [features])
    job = get_or_create_job(session, JobSpec("model", "Fitting", {}, 1, [], [basis]), 10)
    assert session.query(Job).count() == 3
    with pytest.raises(DependentsError, match=r"the queued job “Fitting” .*Cancel it") as error:
        delete_resource(session, network)
    assert [(d.id, d.kind) for d in error.value.dependents] == [(job.id, "job")]


def test_download_names_are_safe_and_distinct(session):
    model, filenames = add_model(session), set()
    for name in (
        '../a"; b\\\u202e.exe',
        "被験者",
        "モデル",
        "x" * 200,
        "x" * 199 + "y",
        "Figure 2",
    ):
        rename_resource(session, evaluation := add_evaluation(session, model), name)
        filenames.add(filename := build_filename(evaluation, "r.nii.gz"))
        assert re.fullmatch(r"s1_vgg16_[A-Za-z0-9_-]{1,160}_r\.nii\.gz", filename)
    assert len(filenames) == 6 and "s1_vgg16_Figure-2_r.nii.gz" in filenames


def test_notes_name_their_videos(session):
    video_id, absent_id = generate_id("stimulus"), generate_id("video")
    fields = {"duration": 20.0, "width": 32, "height": 32, "frame_rate": 1.0, "object_key": ""}
    session.add(Video(id=video_id, name=r"film\1", sha256=video_id, **fields))
    notes = insert_video_names(session, [f"{video_id} and {absent_id}.", "No id."])
    assert notes == [rf"“film\1” ({video_id}) and {absent_id}.", "No id."]
