"""Write a release's storage archive: simulated resources and results of every kind.

Run this file with the release's own interpreter, from the root of the release's checkout, so that
all imports resolve to the release:

    PYTHONPATH=. .venv/bin/python PATH/TO/generate.py COMMIT.tar.zst

The archive contains:

- `data/`: the data directory;
- `catalog.sql`: the same database, dumped from the release's Postgres version;
- `inputs/`: videos that are not uploaded yet;
- `expected.json`: the release's responses, and the requests that created the results;
- `expected.npz`: the release's output for requests that are not in the data directory.

Network weights repeat with a short period, so that the archive is small.
"""

import hashlib
import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from compression.zstd import CompressionParameter
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from cinevox.local import LocalServer
from cinevox_science.features.networks.c3d_checkpoints import SHAPES
from cinevox_science.formats.gates import GATE_SHAPES, write_gates
from cinevox_services.backend import Backend
from cinevox_services.jobs.submission import JobSpec, get_or_create_job
from cinevox_services.schemas.enums import JobKind
from cinevox_services.settings import Settings
from cinevox_services.storage.backup import restore_backup
from tests.support import brains
from tests.support.deployment import BackendServers
from tests.support.harness import ServerHarness
from tests.support.simulation import simulate_bold
from tests.support.videos import write_quadrant_video, write_video

COLLECTIONS = ("videos", "recordings", "atlases", "networks", "results", "jobs")
NETWORK_OPTIONS = {"frame_size": 32, "layers": ["block4", "block5"], "precision": "float32"}
GRID_SHAPE = (2, 3, 4)
rng = np.random.default_rng(0)


def generate_periodic_weights(shape, scale):
    return np.resize(rng.uniform(-scale, scale, 1009).astype(np.float32), shape)


def generate_gates():
    return write_gates(
        {layer: generate_periodic_weights(shape, 0.01) for layer, shape in GATE_SHAPES.items()}
    )


def simulate_responses(quadrant_states):
    signal = simulate_bold(quadrant_states, np.arange(len(quadrant_states)), 4)
    responses = np.tile(signal / signal[10:].std(), 3) + 0.3 * rng.normal(size=(len(signal), 12))
    responses[:, -1] = 0
    return responses.astype(np.float32)


def upload_c3d(harness):
    checkpoint = {}
    for name, shape in SHAPES.items():
        weight = generate_periodic_weights(shape, (6 / np.prod(shape[1:])) ** 0.5)
        checkpoint[f"{name}.weight"] = torch.from_numpy(weight)
        checkpoint[f"{name}.bias"] = torch.from_numpy(generate_periodic_weights(shape[:1], 1))
    torch.save(checkpoint, harness.directory / "c3d.pth")
    return harness.client.upload_network(harness.directory / "c3d.pth", "c3d", mean=[90, 98, 102])


def replace_trained_weights(harness, network):
    """Trained gates are 59 MB of incompressible values; replace them before anything uses them."""
    weights = generate_gates()
    with (
        closing(sqlite3.connect(harness.server.data_directory / "catalog.db")) as connection,
        connection,
    ):
        query = "UPDATE results SET digest = ? WHERE id = ? RETURNING details"
        ((details,),) = connection.execute(query, (hashlib.sha256(weights).hexdigest(), network))
    (harness.server.data_directory / "objects" / json.loads(details)["weights"]).write_bytes(
        weights
    )


def populate_server(harness):
    """Return the requests that were run, and further requests that use their results."""
    client, directory, requests = harness.client, harness.directory, []

    def run_request(route, **body):
        requests.append({"route": route, "body": body, "job": harness.submit_job(route, **body)})
        return client.wait(requests[-1]["job"]).id

    videos = {"train": harness.create_video(90, 1), "test": harness.create_video(60, 2)}
    mask = rng.permutation(24).reshape(GRID_SHAPE) < 12
    mask_path = brains.write_nifti_volume(directory / "mask.nii", mask)
    runs = {}
    for subject in "abc":
        for name, split in (("train", "train"), ("test", "test"), ("repeat", "test")):
            video, quadrant_states = videos[split]
            responses = simulate_responses(quadrant_states)
            runs[subject, name] = client.upload_recording(
                brains.write_nifti_series(directory / "bold.nii.gz", responses, mask, tr=1),
                subject,
                video=video,
                mask=mask_path,
                confounds=rng.normal(size=(len(responses), 2)) if subject == "b" else None,
            )
    video, quadrant_states = videos["train"]
    responses = simulate_responses(quadrant_states)
    events = [{"video": video, "duration": 40}, {"video": video, "onset": 40, "start": 40}]
    parcels = brains.write_cifti(
        directory / "run.ptseries.nii", responses, brains.build_parcels_axis(12), 1
    )
    parcel_recording = client.upload_recording(parcels, "parcels", events=events, skip=2)
    dense = brains.write_cifti(
        directory / "run.dtseries.nii", responses, brains.build_cortex_axis(12), 1
    )
    client.upload_recording(dense, "dense", video=video, sidecar={"StartTime": 0.5})
    left, right = (
        brains.write_gifti(directory / f"{hemisphere}.gii", responses, hemisphere)
        for hemisphere in ("Left", "Right")
    )
    client.upload_recording(left, "surface", right=right, tr=1)
    client.upload_recording(responses, "array", tr=1, time_axis=0)
    labels = brains.write_nifti_volume(
        directory / "atlas.nii", np.arange(24).reshape(GRID_SHAPE) // 12 + 1
    )
    atlas = client.upload_atlas(labels, names=["V1", "Région 2"])

    clips = [
        {"video": harness.create_video(2, seed)[0], "label": seed % 2} for seed in (10, 11, 12)
    ]
    training = {"architecture": "process-memory", "frame_size": 32, "epochs": 1}
    trained = run_request("/networks/train", **training, train=clips[:2], validation=clips[2:])
    replace_trained_weights(harness, trained)
    (directory / "gates.safetensors").write_bytes(generate_gates())
    imported, c3d = client.upload_network(directory / "gates.safetensors"), upload_c3d(harness)
    run_request("/features", video=clips[0]["video"], network=imported, **NETWORK_OPTIONS)
    run_request(
        "/features", video=clips[0]["video"], network=c3d, layers=["fc7"], precision="float32"
    )

    def fit_model(subject, network="vgg16", **options):
        return run_request(
            "/models", recordings=[runs[subject, "train"]], network=network, **options
        )

    alignment = run_request(
        "/align", subjects={subject: [runs[subject, "train"]] for subject in "ab"}
    )
    extended_alignment = run_request("/align", subjects={"c": [runs["c", "train"]]}, base=alignment)
    models = {
        "cnn": fit_model("a", **NETWORK_OPTIONS),
        "confounds": fit_model("b", **NETWORK_OPTIONS, hemodynamics="delays"),
        "recurrent": fit_model("a", trained, **NETWORK_OPTIONS, hrf_peak=4),
        "per_layer": fit_model("a", **NETWORK_OPTIONS, per_layer=True, hemodynamics="canonical"),
        "common": fit_model("b", **NETWORK_OPTIONS, alignment=alignment),
        "defaults": run_request(
            "/models",
            recordings=[{"recording": parcel_recording, "stop": 60}],
            network="vgg16",
            frame_size=32,
        ),
    }

    def evaluate_model(model, subject):
        recordings = [runs[subject, "test"], runs[subject, "repeat"]]
        return run_request("/evaluate", model=models[model], recordings=recordings, atlas=atlas)

    cnn, recurrent = evaluate_model("cnn", "a"), evaluate_model("recurrent", "a")
    evaluate_model("per_layer", "a")
    evaluate_model("common", "c")
    run_request("/predict", model=models["cnn"], video=videos["test"][0])
    comparison = run_request("/compare", a=[recurrent], b=[cnn], atlas=atlas)
    run_request("/group", results=[cnn, evaluate_model("confounds", "b")], array="r", atlas=atlas)
    map_options = {"evaluation": recurrent, "horizon": 2}
    run_request(
        "/maps", **map_options, min_r=0.1, timescale=True, comparison=comparison, atlas=atlas
    )
    run_request("/decode", model=models["common"], recordings=[runs["c", "test"]], window=5)

    new_requests = {}
    for name, model in models.items():
        for path in ("quadrants.mp4", "untagged-hd.mp4"):
            subject = {"subject": "c", "alignment": extended_alignment} if name == "common" else {}
            new_requests[f"{name} {path}"] = ("/predict", {"model": model, "video": path} | subject)
    clip = {"video": clips[1]["video"], "precision": "float32"}
    return requests, new_requests | {
        "evaluation": ("/evaluate", {"model": models["common"], "recordings": [runs["b", "test"]]}),
        "maps": ("/maps", map_options | {"min_r": 0.2}),
        "c3d": ("/features", clip | {"network": c3d, "layers": ["fc7"]}),
        "imported": ("/features", clip | {"network": imported} | NETWORK_OPTIONS),
    }


def hash_bytes(content):
    return hashlib.sha256(content).hexdigest()


def record_responses(harness):
    resources = {name: harness.client.items(name) for name in COLLECTIONS}
    results = [harness.client.result(result["id"]) for result in resources["results"]]
    return {
        "items": resources | {"results": results},
        "arrays": {
            f"{result.id}/arrays/{name}": hash_bytes(result.array(name).tobytes())
            for result in results
            for name in result["arrays"]
        },
        "job_keys": dict(harness.run_query("SELECT id, key FROM jobs")),
        "objects": {
            key: hash_bytes((harness.server.data_directory / "objects" / key).read_bytes())
            for key in harness.list_registered_objects()
        },
    }


def write_new_videos(directory):
    directory.mkdir()
    write_quadrant_video(directory / "quadrants.mp4", 12, seed=3)
    # Saturated colors, on which the BT.601 and BT.709 matrices differ most.
    colors = rng.integers(0, 2, (12, 2, 2, 3), np.uint8) * 255
    frames = list(colors.repeat(360, 1).repeat(640, 2))
    write_video(directory / "untagged-hd.mp4", frames, 1)


def queue_job(data_directory, request):
    """Leave one job queued, as after a shutdown. Return its id."""
    backend = Backend(Settings(data=data_directory))
    ((parameters,),) = sqlite3.connect(data_directory / "catalog.db").execute(
        "SELECT parameters FROM jobs WHERE id = ?", [request["job"]]
    )
    parameters = json.loads(parameters) | {"array": "p"}
    job_spec = JobSpec(JobKind.GROUP, "Summarizing p", parameters, 1, parameters["results"])
    with backend.database.begin_write() as session:
        job_id = get_or_create_job(session, job_spec, 1).id
    backend.database.close()
    return job_id


def dump_postgres_database(data_directory, output_path, temporary_directory):
    shutil.copytree(data_directory, temporary_directory / "source")
    with BackendServers() as servers:
        url = servers.create_urls()["database_url"]
        restore_backup(
            temporary_directory / "source",
            Backend(Settings(data=temporary_directory / "target", database_url=url)),
        )
        command = ["pg_dump", "--clean", "--if-exists", "--file", output_path, url]
        subprocess.run(command, env=servers.get_environment("postgres"), check=True)


def main(archive_path, temporary_directory):
    root = temporary_directory / "archive"
    root.mkdir()
    write_new_videos(root / "inputs")
    with LocalServer(temporary_directory / "data") as server:
        harness = ServerHarness(server)
        requests, new_requests = populate_server(harness)
        keys = {
            role: harness.client.post("/keys", name=role, role=role) for role in ("read", "write")
        }
        harness.client.delete(f"/keys/{keys['write']['id']}")
        expected = record_responses(harness) | {"requests": requests, "new_requests": new_requests}
        expected["api_keys"] = {"valid": keys["read"]["key"], "revoked": keys["write"]["key"]}
        harness.backend.database.close()
    group_request = next(request for request in requests if request["route"] == "/group")
    expected["queued_job"] = queue_job(server.data_directory, group_request)
    shutil.copytree(server.data_directory, root / "data")
    dump_postgres_database(root / "data", root / "catalog.sql", temporary_directory)

    arrays = {}
    with server, server.create_client(progress=False) as client:
        results = {"queued": client.wait(expected["queued_job"])}
        for name, (route, body) in new_requests.items():
            video = {"video": root / "inputs" / body["video"]} if route == "/predict" else {}
            results[name] = client.run(route, **body | video)
        for name, result in results.items():
            arrays |= {f"{name}/{array}": result.array(array) for array in result["arrays"]}
    np.savez(root / "expected.npz", **arrays)
    (root / "expected.json").write_text(json.dumps(expected))
    options = {CompressionParameter.compression_level: 19}
    with tarfile.open(archive_path, "w:zst", options=options) as archive:
        archive.add(root, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name:
        main(Path(sys.argv[1]), Path(directory_name))
