"""Uploading atlases and weights, importing data sets, and running a study file.

The data sets are the tests' simulated replicas.
"""

from playwright.sync_api import expect

from benchmarks.extraction import generate_random_gates
from benchmarks.interfaces import InterfaceTimer, build_small_atlas, print_timings, time_call
from benchmarks.measurement import run_server
from cinevox_science.formats.gates import write_gates
from tests.support import brains, replicas
from tests.support.browser import launch_chromium, open_monitored_page, sign_in
from tests.support.data import DATA_DIRECTORY
from tests.support.harness import ServerHarness

STUDY = """
[data]
layout = "bids"
folder = "bids"
space = "MNI"
test = ["2.*"]
[models.cnn]
network = "vgg16"
frame_size = 32
"""


def time_upload(timer, kind, route, control_name, path, **fields):
    """The resource is deleted before each measurement, so that every upload stores it."""
    upload_by_client = getattr(timer.client, f"upload_{kind}")

    def upload_by_http():
        with path.open("rb") as file:
            timer.harness.http.post(route, data=fields, files={"file": file}).raise_for_status()

    def upload_by_page():
        timer.page.get_by_label(f"Choose {control_name}").set_input_files(path)
        for label, value in fields.items():
            timer.page.get_by_label(label).select_option(value)
        timer.page.get_by_role("button", name=f"Upload {control_name}").click()
        expect(timer.page.get_by_text("Stored", exact=True)).to_be_visible()

    timer.open_view(f"data{route}")
    timings = {}
    for interface, action in (
        ("HTTP", upload_by_http),
        ("client", lambda: upload_by_client(path)),
        ("command", lambda: timer.run_command("upload", kind, path)),
        ("page", upload_by_page),
    ):
        timer.client.delete(f"{route}/{upload_by_client(path)}")
        timings[interface] = time_call(action)
    print_timings(f"upload {path.name}", timings)


def time_dataset_imports(timer, directory):
    for layout, write_dataset, options in (
        ("bids", replicas.write_bids_dataset, ["--space", "MNI"]),
        ("purdue", replicas.write_purdue_dataset, []),
        ("vim2", replicas.write_vim2_dataset, []),
    ):
        write_dataset(directory / layout)
        seconds = time_call(timer.run_command, "import", layout, directory / layout, *options)
        print_timings(f"import {layout}", {"command": seconds})
    seconds = time_call(timer.run_command, "import", "actions", DATA_DIRECTORY / "actions")
    print_timings("import the action clips", {"command": seconds})
    (study_path := directory / "study.toml").write_text(STUDY)
    arguments = ("run", study_path, "--output", directory / "results")
    print_timings(
        "a study file",
        {label: time_call(timer.run_command, *arguments) for label in ("first", "again")},
    )


def main():
    with (
        run_server() as (server, _, directory),
        launch_chromium() as browser,
        open_monitored_page(browser, server.url) as page,
    ):
        sign_in(page, server.key)
        timer = InterfaceTimer(ServerHarness(server), page)
        small_atlas = directory / "small.dlabel.nii"
        build_small_atlas(brains.build_grayordinate_axis(DATA_DIRECTORY)[:500]).to_filename(
            small_atlas
        )
        for atlas in (small_atlas, DATA_DIRECTORY / "brain-files" / "glasser.dlabel.nii"):
            time_upload(timer, "atlas", "/atlases", "an atlas", atlas)
        gates_path = directory / "gates.safetensors"
        gates_path.write_bytes(write_gates(generate_random_gates()))
        time_upload(
            timer, "network", "/networks", "weights", gates_path, architecture="process-memory"
        )
        time_dataset_imports(timer, directory)


if __name__ == "__main__":
    main()
