"""Simulated data stored by earlier releases loads unchanged, and its models predict as before."""

import hashlib
import html
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from cinevox_api.analyses.handler import load_handlers
from cinevox_api.analyses.resolver import InputResolver
from cinevox_services.jobs.versions import METHODS_VERSIONS
from cinevox_services.schemas.analyses import ANALYSES
from cinevox_services.schemas.base import PreviousDefault
from tests.support.source_copy import SourceCopy

KIND_BY_ROUTE = {spec.route: kind for kind, spec in ANALYSES.items()}
RELEASED_VERSIONS = {"alignment": 2}
NEW_ROUTES = {"/tuning", "/designs", "/cross-validate"}


def hash_bytes(content):
    return hashlib.sha256(content).hexdigest()


def assert_contains(actual, expected, path=""):
    """Later releases may add keys to a response, but may not change or remove any."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}/{key}")
    else:
        assert actual == expected, path


def apply_released_defaults(route, body):
    """Name the methods that were the defaults of the release, as the changelog instructs."""
    fields = ANALYSES[KIND_BY_ROUTE[route]].request_type.model_fields
    defaults = {name: field.exclude_if for name, field in fields.items()}
    return {n: d.value for n, d in defaults.items() if isinstance(d, PreviousDefault)} | body


def plan_job(release, request):
    kind, backend = KIND_BY_ROUTE[request["route"]], release.harness.backend
    with backend.database.begin_read() as session:
        body = ANALYSES[kind].request_type(
            **apply_released_defaults(request["route"], request["body"])
        )
        return load_handlers()[kind].plan_job(InputResolver(session, backend.settings), body)


def find_request(release, route, field=None):
    matches = (request for request in release.requests if request["route"] == route)
    return next(request for request in matches if field is None or field in request["body"])


@pytest.fixture
def released_versions(monkeypatch):
    for kind in {*METHODS_VERSIONS, *RELEASED_VERSIONS}:
        monkeypatch.setitem(METHODS_VERSIONS, kind, RELEASED_VERSIONS.get(kind, 1))


def test_every_resource_is_unchanged(release):
    assert {request["route"] for request in release.requests} == KIND_BY_ROUTE.keys() - NEW_ROUTES
    for collection, resources in release.items.items():
        listed_ids = {resource["id"] for resource in release.harness.client.items(collection)}
        assert listed_ids >= {resource["id"] for resource in resources} != set()
        for resource in resources:
            route = f"/{collection}/{resource['id']}"
            assert_contains(release.harness.client.get(route), resource, route)
    for name, status in (("valid", 200), ("revoked", 401)):
        headers = {"Authorization": f"Bearer {release.api_keys[name]}"}
        assert release.harness.http.get("/videos", headers=headers).status_code == status


def test_every_array_and_object_is_unchanged(release):
    for path, expected in release.arrays.items():
        result_id, _, name = path.split("/")
        assert (
            hash_bytes(release.harness.client.result(result_id).array(name).tobytes()) == expected
        ), path
    assert release.harness.list_registered_objects() >= release.objects.keys()
    for key, expected in release.objects.items():
        assert hash_bytes(b"".join(release.harness.backend.store.stream_object(key))) == expected, (
            key
        )


def test_every_result_has_a_report(release):
    first_result, *other_results = results = release.items["results"]
    query = {"also": [result["id"] for result in other_results]}
    response = release.harness.http.get(f"/results/{first_result['id']}/report", params=query)
    assert response.status_code == 200
    report = html.unescape(response.text)
    for result in results:
        assert result["title"] in report
        assert all(
            note.replace("`", "") in re.sub("`|</?code>", "", report) for note in result["notes"]
        )
    assert "Région 2" in report
    assert "data:image/png;base64," in report
    for phrase in ("Welch spectrum", "cubic trend", "without a test", "permuting blocks of 10 s"):
        assert phrase in report
    # These methods are later than the release.
    for phrase in ("marginal likelihood", "banded", "phase randomization", "Where such a fold"):
        assert phrase not in report


def test_new_analyses_equal_those_of_the_release(release):
    client = release.harness.client
    results = {"queued": client.wait(release.queued_job)}
    for name, (route, body) in release.new_requests.items():
        video = {"video": release.inputs / body["video"]} if route == "/predict" else {}
        results[name] = client.run(route, **apply_released_defaults(route, body) | video)
    for key, expected in release.outputs.items():
        name, array = key.split("/")
        if key in ("queued/t", "queued/p", "queued/q"):  # The release tested `level` against zero.
            assert np.isnan(results[name].array(array)).all()
            continue
        # `fast` precision uses bfloat16 and int8 only on some processors.
        tolerance = 0.05 if name.startswith("defaults") else 1e-3
        absolute_tolerance = tolerance * np.nanmax(np.abs(expected), initial=0)
        actual = results[name].array(array)
        np.testing.assert_allclose(actual, expected, 0, absolute_tolerance, err_msg=key)


def test_results_of_corrected_methods_are_not_returned_for_new_requests(release):
    assert_contains(dict(release.harness.run_query("SELECT id, key FROM jobs")), release.job_keys)
    for request in release.requests:
        assert plan_job(release, request).key != release.job_keys[request["job"]], request


@pytest.mark.usefixtures("released_versions")
def test_job_keys_are_unchanged_at_the_released_versions(release):
    planned_keys = set()
    for request in release.requests:
        job = plan_job(release, request)
        # `timescale` now depends on features, where the release's depended on a PCA.
        if not request["body"].get("timescale"):
            assert job.key == release.job_keys[request["job"]], request
        planned_keys |= job.graph.keys() - {job.key} | {release.job_keys[request["job"]]}
    assert planned_keys <= set(release.job_keys.values())
    assert len(planned_keys) == len(release.job_keys) - 2  # That PCA and its extraction.


@pytest.mark.usefixtures("released_versions")
@pytest.mark.parametrize(
    ("kind", "route", "changed_kinds"),
    [
        ("features", "/models", {"features", "basis", "model"}),
        ("basis", "/models", {"basis", "model"}),
        ("gates", "/maps", {"gates", "maps"}),
        # A stored model keeps the version of extraction that it was fitted with.
        ("features", "/predict", set()),
        ("features", "/evaluate", set()),
        ("features", "/maps", {"maps"}),
    ],
)
def test_a_new_version_changes_dependent_keys(release, monkeypatch, kind, route, changed_kinds):
    monkeypatch.setitem(METHODS_VERSIONS, kind, 2)
    jobs = plan_job(release, find_request(release, route)).graph.values()
    assert {job.kind for job in jobs if job.key not in release.job_keys.values()} == changed_kinds


PRINT_KEYS_SCRIPT = """
import json, sys
from cinevox_api.analyses.handler import load_handlers
from cinevox_api.analyses.resolver import InputResolver
from cinevox_services.backend import Backend
from cinevox_services.jobs.versions import METHODS_VERSIONS
from cinevox_services.schemas.analyses import ANALYSES
from cinevox_services.settings import Settings

settings, versions, requests = json.load(sys.stdin)
METHODS_VERSIONS.clear()
METHODS_VERSIONS.update(versions)
backend = Backend(Settings(**settings))
with backend.database.begin_read() as session:
    inputs = InputResolver(session, backend.settings)
    for kind, body in requests:
        print(*load_handlers()[kind].plan_job(inputs, ANALYSES[kind].request_type(**body)).graph)
"""


def test_added_field_takes_its_previous_default_in_stored_results(release, tmp_path):
    source = SourceCopy(tmp_path)
    field = '    added: str = Field("new", exclude_if=PreviousDefault("old"))\n'
    source.insert_before("cinevox_services/schemas/options.py", "    network: NetworkId", field)
    alignment_path = "cinevox_services/schemas/analyses/alignment.py"
    source.insert_before(alignment_path, "    subjects: Subjects", field)
    statement = "from cinevox_services.schemas.base import PreviousDefault\n"
    source.insert_before(alignment_path, "Subjects = ", statement)
    prediction_request, join_request = (
        find_request(release, "/predict"),
        find_request(release, "/align", "base"),
    )
    requests = [
        ("prediction", prediction_request["body"]),
        ("alignment", join_request["body"] | {"added": "old"}),
        ("alignment", join_request["body"]),
    ]
    settings = release.harness.backend.settings
    fields = {name: str(getattr(settings, name)) for name in ("data", "database_url", "store_url")}
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_KEYS_SCRIPT],
        input=json.dumps([fields, RELEASED_VERSIONS, requests]),
        env=os.environ | source.environment,
        text=True,
    )
    prediction_keys, old_keys, new_keys = (line.split() for line in output.splitlines())
    assert len(prediction_keys) == 2
    assert set(prediction_keys) <= set(release.job_keys.values())
    assert old_keys == [release.job_keys[join_request["job"]]] != new_keys


def test_a_stored_model_has_receptive_fields(release):
    """The release stored no unit layout with its networks."""
    client = release.harness.client
    ids = [item["id"] for item in release.items["results"] if item["kind"] == "model"]
    models = map(client.result, ids)
    model = next(m for m in models if m.summary["network"] == "vgg16" and m.summary["subject"])
    voxel = int(np.nanargmax(model.array("cv_r")))
    tuning = client.tuning(model=model, voxels=[voxel], min_r=-1)
    assert np.isfinite(tuning.array("receptive_field")[:, voxel]).all()
    assert tuning.array("layer_fraction")[:, voxel].sum() == pytest.approx(1, abs=1e-4)
