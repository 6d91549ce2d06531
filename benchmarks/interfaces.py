"""Each feature through HTTP, the client, the command and the page, on a small and a large study.

Responses are simulated and frames small, so that the interfaces' overhead is visible. Each analysis
runs once to cache its dependencies; its result is then deleted and recomputed per interface.
"""

import json
import os
import subprocess
import sys
import time
from itertools import count
from urllib.parse import urlencode

import numpy as np
from nibabel.cifti2 import Cifti2Image, LabelAxis
from playwright.sync_api import expect

from benchmarks.measurement import run_server
from cinevox_services.schemas.analyses import ANALYSES
from tests.support import brains
from tests.support.browser import launch_chromium, open_monitored_page, sign_in
from tests.support.data import DATA_DIRECTORY
from tests.support.harness import ServerHarness
from tests.support.simulation import simulate_bold
from tests.support.videos import write_quadrant_video

NETWORK_OPTIONS = {"network": "vgg16", "frame_size": 32}
SUBJECTS = ("s0", "s1")


def time_call(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def print_timings(name, timings):
    cells = (f"{label} {duration:.2f}" for label, duration in timings.items())
    print(f"  {name}: {', '.join(cells)}", flush=True)


class InterfaceTimer:
    def __init__(self, harness, page):
        self.harness, self.client, self.page = harness, harness.client, page

    def run_command(self, *arguments):
        credentials = {
            "CINEVOX_URL": self.harness.server.url,
            "CINEVOX_API_KEY": self.harness.server.key,
        }
        command = [sys.executable, "-m", "cinevox", *map(str, arguments)]
        subprocess.run(command, env=os.environ | credentials, check=True, capture_output=True)

    def get_response(self, path):
        return self.harness.http.get(path).raise_for_status()

    def open_view(self, view):
        self.page.goto(f"{self.harness.server.url}/#/{view}")
        self.page.reload()
        expect(self.page.locator("h1")).to_be_visible()

    def time_uploads(self, files):
        """`files` yields (path, fields) pairs, each a distinct upload."""

        def upload_by_http(path, fields):
            with path.open("rb") as file:
                response = self.harness.http.post(f"/{kind}s", data=fields, files={"file": file})
            response.raise_for_status()

        def upload_by_page(path, fields):
            input_label = "Choose a recording" if fields else "Choose videos"
            self.page.get_by_label(input_label).set_input_files(path)
            if fields:
                self.page.get_by_label("Subject", exact=True).fill(fields["subject"])
                self.page.get_by_role("button", name="Upload a recording").click()
            expect(self.page.get_by_text("Stored", exact=True)).to_be_visible()

        path, fields = next(files)
        kind = "recording" if fields else "video"
        timings = {"HTTP": time_call(upload_by_http, path, fields)}
        path, fields = next(files)
        timings["client"] = time_call(getattr(self.client, f"upload_{kind}"), path, **fields)
        path, fields = next(files)
        timings["command"] = time_call(
            self.run_command, "upload", kind, path, *format_options(fields)
        )
        self.open_view(f"data/{kind}s")
        timings["page"] = time_call(upload_by_page, *next(files))
        print_timings(f"upload a {kind}", timings)

    def time_analysis(self, name, body, checkboxes=(), text_inputs=()):
        """For the page, `checkboxes` are (group, label) and `text_inputs` are (label, text)."""
        (route,) = (spec.route for spec in ANALYSES.values() if spec.name == name)

        def submit_by_http():
            job_id = self.harness.submit_job(route, **body)
            while not (result := self.harness.get_job(job_id, wait=30)["result"]):
                assert self.harness.get_job(job_id)["state"] != "failed"
            self.get_response(f"/results/{result}")

        def submit_by_page():
            self.page.locator("form button.primary").click()
            expect(self.page.get_by_role("link", name="Download the report")).to_be_visible()

        result, timings = self.client.run(route, **body), {}
        presets = {field: value for field, value in body.items() if is_url_preset(value)}
        self.open_view(f"analyse/{name}?{urlencode(presets, doseq=True)}")
        for group, label in checkboxes:
            self.page.get_by_role("group", name=group, exact=True).get_by_label(label).check()
        for label, text in text_inputs:
            self.page.get_by_label(label).fill(text)
        for interface, submit_request in (
            ("HTTP", submit_by_http),
            ("client", lambda: getattr(self.client, name)(**body)),
            ("command", lambda: self.run_command(name.replace("_", "-"), *format_options(body))),
            ("page", submit_by_page),
        ):
            self.client.delete(f"/results/{result.id}")
            timings[interface] = time_call(submit_request)
            job_count = len(self.client.items("jobs"))
            result = self.client.run(route, **body)
            assert len(self.client.items("jobs")) == job_count, (
                f"{interface} sent {self.client.items('jobs')[1]}, not {body}"
            )
        timings["rendering"] = time_call(self.wait_until_rendered, result)
        timings["report"] = time_call(self.get_response, f"/results/{result.id}/report")
        print_timings(name, timings)
        return result.id

    def wait_until_rendered(self, result):
        if result["space"]:
            expect(self.page.locator(".color-bar")).to_contain_text(" of ")
        for image in self.page.locator("figure img").all():
            expect(image).to_have_js_property("complete", True)

    def time_downloads(self, result_id):
        result = self.client.result(result_id)
        for name in ("r", "prediction"):
            formats = ("npy", "native", "gifti&hemisphere=left", "csv", "png")
            path = f"/results/{result_id}/arrays/{name}?format="
            timings = {
                query.partition("&")[0]: time_call(self.get_response, path + query)
                for query in formats
            }
            timings["client"] = time_call(result.image, name)
            timings["command"] = time_call(
                self.run_command, "download", result_id, name, "-o", self.harness.directory
            )
            print_timings(f"download {name}", timings)
        self.open_view(f"results/{result_id}")
        self.wait_until_rendered(result)
        print_timings("a voxel", {"page": time_call(self.show_voxel)})

    def time_model_file(self, model):
        def import_by_http():
            with path.open("rb") as file:
                self.harness.http.post("/models/import", files={"file": file}).raise_for_status()

        path = self.harness.directory / "model.safetensors"
        timings = {
            "HTTP": time_call(self.get_response, f"/models/{model}/export"),
            "client": time_call(self.client.result(model).export, path),
            "command": time_call(self.run_command, "export", model, "-o", path),
        }
        print_timings("export a model", timings)
        timings = {}
        for interface, import_model in (
            ("HTTP", import_by_http),
            ("client", lambda: self.client.import_model(path)),
            ("command", lambda: self.run_command("upload", "model", path)),
        ):
            timings[interface] = time_call(import_model)
            self.client.delete(f"/results/{self.client.import_model(path).id}")
        print_timings("import a model", timings)

    def show_voxel(self):
        self.page.get_by_label("Voxel", exact=True).fill("5")
        self.page.keyboard.press("Enter")
        expect(self.page.get_by_role("img", name="Predicted against")).to_be_visible()


def is_url_preset(value):
    """A form takes scalars and lists of ids from its URL."""
    return not isinstance(value[0] if isinstance(value, list) else value, dict)


def format_options(fields):
    for name, value in fields.items():
        yield f"--{name.replace('_', '-')}"
        yield value if isinstance(value, str) else json.dumps(value)


def upload_recordings(harness, voxel_axis, volume_count):
    """Return the recording ids as {run: {subject: id}}, and the test video's id."""
    rng, runs = np.random.default_rng(0), {"train": {}, "test": {}}
    for run in runs:
        video, quadrant_states = harness.create_video(volume_count)
        signal = 5 * simulate_bold(quadrant_states, np.arange(volume_count)).astype("f4")
        for subject in SUBJECTS:
            values = rng.standard_normal((volume_count, len(voxel_axis)), np.float32)
            values[:, ::5] += signal[:, np.arange(values[:, ::5].shape[1]) % 4]
            path = brains.write_cifti(
                harness.directory / f"{run}.dtseries.nii", values, voxel_axis, 1
            )
            runs[run][subject] = harness.client.upload_recording(path, subject, video=video)
    return runs, video


def build_small_atlas(voxel_axis):
    """Return a CIFTI atlas of up to ten regions with 300 voxels each."""
    labels = np.arange(len(voxel_axis))[None] // 300 + 1
    table = {label: (f"R{label}" if label else "???", (1, 1, 1, 1)) for label in range(11)}
    axes = (LabelAxis(["regions"], [table]), voxel_axis)
    return Cifti2Image((labels * (labels <= 10)).astype("f4"), axes)


def time_study(timer, voxel_axis, volume_count, clip_count):
    print(f"{len(voxel_axis):,} voxels, 4 runs of {volume_count} volumes, {clip_count} clips")
    harness, client, time_analysis = timer.harness, timer.client, timer.time_analysis
    runs, video = upload_recordings(harness, voxel_axis, volume_count)
    atlas = {"atlas": client.upload_atlas(DATA_DIRECTORY / "brain-files" / "glasser.dlabel.nii")}
    timer.time_uploads(
        (write_quadrant_video(harness.directory / "new.mp4", volume_count, seed)[0], {})
        for seed in count()
    )
    timer.time_uploads(
        (harness.directory / "test.dtseries.nii", {"subject": f"u{index}"}) for index in count()
    )

    time_analysis("features", {"video": video, **NETWORK_OPTIONS})
    fit = {"recordings": [runs["train"]["s0"]], **NETWORK_OPTIONS}
    model = time_analysis("fit", fit)
    time_analysis("predict", {"model": model, "video": video})
    test = {"model": model, "recordings": [runs["test"]["s0"]]}
    evaluation = time_analysis("evaluate", test | atlas)
    time_analysis("decode", test)
    time_analysis("maps", {"evaluation": evaluation, "min_r": 0.3, **atlas})
    timer.time_downloads(evaluation)
    # The page sends recordings in the order of its list, newest first.
    time_analysis("cross_validate", fit | {"recordings": [*test["recordings"], *fit["recordings"]]})
    time_analysis("tuning", {"model": model, "evaluation": evaluation, **atlas})
    time_analysis("design", {"model": model})
    timer.time_model_file(model)

    def fit_and_evaluate(subject, **options):
        model = client.fit(**fit | {"recordings": [runs["train"][subject]]} | options)
        return client.evaluate(model=model, recordings=[runs["test"][subject]]).id

    group_body = {"results": [evaluation, fit_and_evaluate("s1")], "array": "r", **atlas}
    time_analysis("group", group_body)
    comparison_body = {
        "a": [evaluation],
        "b": [fit_and_evaluate("s0", network="timm:resnet18.a1_in1k")],
        **atlas,
    }
    time_analysis("compare", comparison_body)
    subjects = {"subjects": {subject: [runs["train"][subject]] for subject in SUBJECTS}}
    small_atlas = {"atlas": client.upload_atlas(build_small_atlas(voxel_axis))}
    time_analysis(
        "align", subjects | small_atlas, [("Subjects", f"{subject}: train") for subject in SUBJECTS]
    )
    print_timings(
        "align, all of Glasser's regions", {"client": time_call(client.align, **subjects | atlas)}
    )
    time_training(timer, clip_count)


def time_training(timer, clip_count):
    body, text_inputs = {"architecture": "process-memory", "frame_size": 32, "epochs": 2}, []
    for split, seeds in (("train", range(10, 10 + clip_count)), ("validation", range(8, 10))):
        body[split] = [
            {"video": timer.harness.create_video(6, seed)[0], "label": str(seed % 2)}
            for seed in seeds
        ]
        text_inputs.append(
            (f"{split} clips", "\n".join(f"quadrants-{seed}.mp4, {seed % 2}" for seed in seeds))
        )
    timer.time_analysis("train", body, text_inputs=text_inputs)


def main():
    grayordinate_axis = brains.build_grayordinate_axis(DATA_DIRECTORY)
    for study in ((grayordinate_axis[:500], 100, 4), (grayordinate_axis, 600, 60)):
        with (
            run_server() as (server, _, _),
            launch_chromium() as browser,
            open_monitored_page(browser, server.url) as page,
        ):
            sign_in(page, server.key)
            time_study(InterfaceTimer(ServerHarness(server), page), *study)


if __name__ == "__main__":
    main()
