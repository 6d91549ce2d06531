import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.deployment import (
    SECRET_NAMES,
    DistributedDeployment,
    convert_to_environment,
    run_cli,
    run_compose_config,
)
from tests.support.harness import (
    ServerHarness,
    SimulatedStudy,
    assert_problem_response,
    create_http_client,
)


def test_compose_has_no_default_secret_and_publishes_only_the_gateway(servers):
    configuration = json.loads(run_compose_config(servers.secrets, "--profile", "gpu").stdout)
    services = configuration["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["gateway"]
    assert "gpu-worker" in services.keys() - servers.services.keys()
    for name in SECRET_NAMES:
        assert name in run_compose_config(servers.secrets | {name: ""}).stderr
    with create_http_client(f"http://127.0.0.1:{servers.ports['8333']}") as anonymous_client:
        assert anonymous_client.get("/cinevox/").status_code == 403


@pytest.mark.long
def test_queue_routing_metrics_cors_and_logs_with_two_gateways(servers, tmp_path):
    origin = "https://lab.example"
    settings = convert_to_environment(queues="algebra", allowed_origins=origin)
    with (
        DistributedDeployment(servers, tmp_path / "data", settings) as deployment,
        ServerHarness(deployment) as harness,
    ):
        second_url = deployment.allocate_gateway_url("gateway 2")
        deployment.start_process("gateway 2")

        def get_metric(name, **labels):
            text = harness.http.get(f"{second_url}/metrics").text
            (value,) = (
                sample.value
                for family in text_string_to_metric_families(text)
                for sample in family.samples
                if (sample.name, sample.labels) == (name, labels)
            )
            return value

        submission = harness.http.post(
            "/features", json={"video": harness.create_video(3)[0], "network": "vgg16"}
        )
        job_id = submission.json()["id"]
        assert harness.get_job(job_id, wait=2)["state"] == "queued"
        assert get_metric("cinevox_queue_depth", queue="network") == 1
        assert get_metric("cinevox_queue_age_seconds", queue="network") >= 2
        assert get_metric("cinevox_workers", queue="network") == 0
        deployment.start_process("worker 2", CINEVOX_QUEUES="network")
        job = harness.http.get(f"{second_url}/jobs/{job_id}?wait=60").json()
        assert job["state"] == "succeeded"
        assert get_metric("cinevox_job_duration_seconds_gcount", kind="features") == 1

        for request_origin, expected_origin in ((origin, origin), ("https://other.example", None)):
            response = harness.http.get("/videos", headers={"Origin": request_origin})
            assert response.headers.get("access-control-allow-origin") == expected_origin
        log_text = deployment.log_path.read_text()
    records = [json.loads(line) for line in log_text.splitlines()]
    job_records = [record for record in records if record.get("job_id") == job_id]
    assert job_records[0]["request_id"] == submission.headers["x-request-id"]
    assert job_records[-1]["event"] == "Succeeded"
    assert not any(secret in log_text for secret in servers.secrets.values())


def test_keys_command_adds_lists_and_revokes_keys(embedded_server):
    settings = {"url": embedded_server.server.url, "api_key": embedded_server.server.key}
    read_key = run_cli("keys", "add", "student", "--role", "read", **settings).stdout.strip()
    process = run_cli("keys", "list", **settings | {"api_key": read_key})
    assert (process.returncode, "admin" in process.stderr) == (5, True)
    lines = run_cli("keys", "list", **settings).stdout.splitlines()
    (key_id,) = (line.split()[0] for line in lines if "student" in line)
    assert run_cli("keys", "revoke", key_id, **settings).returncode == 0
    headers = {"Authorization": f"Bearer {read_key}"}
    assert_problem_response(embedded_server.http.get("/videos", headers=headers), 401)


@pytest.mark.long
def test_cache_eviction_retains_requested_features(start_server):
    harness = start_server("embedded", max_cache_bytes=0, tidy_seconds=0.3)
    study = SimulatedStudy(harness)
    requested = harness.client.run(
        "/features", video=harness.create_video(3)[0], **study.NETWORK_OPTIONS
    )
    job_id = harness.submit_job(
        "/evaluate", model=study.model["id"], recordings=[study.test_recording]
    )
    assert harness.client.wait(job_id)["summary"]["median_r"] > 0.8

    def list_feature_ids():
        return [features["id"] for features in harness.client.get("/features")["items"]]

    harness.wait_until(job_id, lambda _: list_feature_ids() == [requested["id"]])
    harness.wait_until(
        job_id, lambda _: harness.list_objects() == harness.list_registered_objects()
    )
