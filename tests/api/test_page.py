"""The web page in a browser: analysis forms, jobs, names and listings."""

import re

import numpy as np
import pytest
from PIL import Image

from cinevox_services.db.clock import CurrentTime
from cinevox_services.db.models import Job, generate_id
from cinevox_services.schemas.analyses import ANALYSES
from tests.support.browser import (
    PHONE_VIEWPORT,
    allow_errors,
    click_button,
    expect,
    fill_fields,
    open_view,
    save_screenshot,
)

pytest_plugins = ["tests.support.browser_fixtures"]

MARKUP = "<img src=x onerror=alert(1)>"
RESULT_URL = "() => location.hash.startsWith('#/results/')"


def wait_for_result(page, harness):
    """Wait until the page redirects to a result, and return that result."""
    page.wait_for_function(RESULT_URL)
    expect(page.get_by_role("link", name="Download the report")).to_be_visible()
    return harness.client.result(re.search(r"#/results/(\w+)", page.url)[1])


def list_tab_routes(page, label):
    tabs = page.get_by_role("navigation", name=label).get_by_role("link")
    return [tab.get_attribute("href").removeprefix("#/") for tab in tabs.all()]


def test_fit_form_reports_invalid_values_and_names_the_model(page, harness, study, browser):
    subject = f"fit-{browser.name}"
    # Six rows enable the filter.
    for seed in range(6):
        study.upload_recording(study.test_video, study.test_quadrant_states, seed, f"pool-{seed}")
    recording = study.upload_recording(study.train_video, study.train_quadrant_states, 3, subject)
    open_view(page, "analyse/fit")
    job_count = len(harness.client.items("jobs"))
    recordings = page.get_by_role("group", name="Recordings", exact=True)
    recordings.get_by_label("Filter").fill(subject)
    click_button(recordings, "Choose all shown")
    recordings.get_by_label("Filter").press("Enter")
    recordings.get_by_label("Use to second").fill("200")

    page.get_by_text("More options").click()
    page.get_by_label("Frame size").last.fill("32.5")
    page.get_by_text("More options").click()
    click_button(page, "Fit")
    expect(page.get_by_role("alert")).to_contain_text("Frame size: ")
    expect(page.get_by_label("Frame size").last).to_be_visible()
    page.get_by_label("Frame size").last.fill("33")
    allow_errors(page, "422")
    click_button(page, "Fit")
    expect(page.get_by_role("alert")).to_contain_text("frame_size is 33")
    save_screenshot(page, "fit-invalid")
    assert len(harness.client.items("jobs")) == job_count

    page.get_by_label("Frame size").last.fill("32")
    pool = page.get_by_role("group", name="Pool with other subjects", exact=True)
    pool.get_by_label("pool-0:").check()
    fill_fields(page, {"Name": f"{MARKUP} {subject}"})
    page.get_by_role("button", name="Fit", exact=True).dblclick()
    model = wait_for_result(page, harness)
    expect(page.locator("h1")).to_have_text(f"{MARKUP} {subject}")
    parameters = model["provenance"]["parameters"]
    assert [(span["recording"], span["stop"]) for span in parameters["recordings"]] == [
        (recording, 200)
    ]
    assert len(parameters["pool"]) == 1

    click_button(page, "Rename")
    fill_fields(page, {"New name": f"renamed {subject}"})
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(f"renamed {subject}")
    page.get_by_role("link", name="Predict", exact=True).click()
    selected_model = page.get_by_label("Model", exact=True).locator("option:checked")
    expect(selected_model).to_have_text(f"renamed {subject}")


def test_built_in_network_has_no_edit_buttons(page):
    open_view(page, "results/vgg16")
    expect(page.get_by_role("link", name="Fit a model")).to_be_visible()
    expect(page.get_by_role("button", name="Rename")).to_have_count(0)
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)


def test_link_to_deleted_resource_selects_no_other(page, harness, study):
    job_count = len(harness.client.items("jobs"))
    open_view(page, f"analyse/predict?model=model_deleted&video={study.test_video}")
    expect(page.get_by_label("Model", exact=True)).to_have_value("model_deleted")
    click_button(page, "Predict")
    expect(page.get_by_role("alert")).to_contain_text("Model: This model has been deleted")
    save_screenshot(page, "deleted-model")
    open_view(page, f"analyse/evaluate?model={study.model.id}&recordings=recording_deleted")
    click_button(page, "Evaluate")
    expect(page.get_by_role("alert")).to_contain_text("recording_deleted has been deleted")
    assert len(harness.client.items("jobs")) == job_count


def test_cancelled_job_runs_again(page, harness, study):
    video, _ = harness.create_video(3)
    body = {"video": video, **study.NETWORK_OPTIONS}
    job = Job(id=generate_id("job"), kind="features", label=MARKUP, parameters={}, cost=1)
    job.route, job.request_body, job.queue = "/features", body, "compute"
    # `not_before` keeps the job queued until it is cancelled.
    job.is_urgent, job.is_requested, job.not_before = False, True, CurrentTime() + 3600
    with harness.backend.database.begin_write() as session:
        session.add(job)
    open_view(page, f"jobs/{job.id}")
    expect(page.locator("main")).to_contain_text("The result opens when it is ready")
    page.get_by_role("button", name="Cancel").dblclick()
    expect(page.locator("main")).to_contain_text("The job was cancelled, and has no result")
    expect(page.locator("main")).not_to_contain_text("The result opens")
    save_screenshot(page, "job-cancelled")
    page.get_by_role("button", name="Run again").click()
    result = wait_for_result(page, harness)
    (new_job,) = (job for job in harness.client.items("jobs") if job["result"] == result.id)
    assert new_job["route"] == "/features"
    assert harness.client.get(f"/jobs/{new_job['id']}/request") == body


def test_job_runs_again_with_its_sets_in_their_order(page, harness, study):
    """The order gives the sign of a contrast, and JavaScript sorts the keys that are integers."""
    sets = {label: [harness.create_video(2)[0] for _ in range(2)] for label in ("100", "20")}
    job = Job(id=generate_id("job"), kind="experiment", label="sets", parameters={}, cost=1)
    job.route, job.queue, job.state = "/predict", "compute", "cancelled"
    job.is_urgent, job.is_requested = False, True
    job.request_body = {"model": study.model.id, "sets": sets}
    with harness.backend.database.begin_write() as session:
        session.add(job)
    open_view(page, f"jobs/{job.id}")
    page.get_by_role("button", name="Run again").click()
    assert wait_for_result(page, harness).summary["contrasts"][0]["name"] == "100 vs 20"


def test_refusal_links_its_dependents(page, harness, study):
    allow_errors(page, "409")
    open_view(page, f"data/videos?id={study.train_video}")
    page.get_by_role("button", name="Delete").click()
    click_button(page.get_by_role("dialog"), "Delete")
    refusal = page.get_by_role("dialog").get_by_role("alert")
    expect(refusal.locator(f"a[href$='{study.train_recording}']")).to_contain_text("simulated")
    save_screenshot(page, "refusal")
    refusal.locator(f"a[href$='{study.train_recording}']").click()
    expect(page.get_by_role("cell", name="simulated", exact=True)).to_have_count(1)
    page.get_by_role("button", name="Delete").click()
    click_button(page.get_by_role("dialog"), "Delete")
    refusal.locator(f"a[href$='{study.model.id}']").click()
    expect(page.locator("h1")).to_have_text(harness.client.result(study.model.id)["title"])


def test_deleted_stimulus_leaves_pickers_and_rows_are_not_duplicated(page, harness, browser):
    prefix = f"row-{browser.name}-"
    ids = [harness.client.create_stimulus(f"{prefix}{index}", 10) for index in range(52)]
    open_view(page, "data/stimuli")
    page.get_by_role("button", name="Show more").dblclick()
    expect(page.locator("td:first-child", has_text=prefix)).to_have_count(52)

    form_tab = page.context.new_page()
    form_tab.goto(f"{harness.server.url}/#/data/recordings")
    picker = form_tab.get_by_label("Video", exact=True)
    picker.select_option(ids[-1])
    for index in (50, 51):
        click_button(page, f"Delete {prefix}{index}")
        click_button(page.get_by_role("dialog"), "Delete")
        expect(page.locator("td:first-child", has_text=prefix)).to_have_count(101 - index)
        expect(picker).not_to_contain_text(f"{prefix}{index}")
    expect(picker.locator("option:checked")).to_have_text(f"Not found: {ids[-1]}")
    for id in ids[:50]:
        harness.client.delete(f"/stimuli/{id}")


def test_failure_is_reported_after_leaving_the_form(proxied_page, proxy, study):
    page = proxied_page
    open_view(page, f"analyse/predict?model={study.model.id}&video={study.test_video}")
    proxy.blocked_request = b"POST /predict"
    # One task submits and removes the view, so the response arrives after the navigation.
    page.locator("form").evaluate(
        "form => { form.requestSubmit(); form.remove(); location.hash = '#/jobs'; }"
    )
    expect(page.locator("h1")).to_have_text("Jobs")
    expect(page.locator("#notices")).to_contain_text("“Predict” failed. The server does not")


def test_images_are_uploaded_in_batches_and_contrasted(page, harness, study, browser, tmp_path):
    rng = np.random.default_rng(list(browser.name.encode()))
    paths = []
    for label, max_level in (("dark", 60), ("bright", 255)):
        for index in range(4):
            paths.append(tmp_path / f"{browser.name}-{label}-{index}.png")
            Image.fromarray(rng.integers(0, max_level, (32, 32, 3), np.uint8)).save(paths[-1])
    (invalid_path := tmp_path / "invalid.png").write_text("This is not an image.")
    allow_errors(page, "422")
    open_view(page, "data/videos")
    page.get_by_label("Choose videos").set_input_files([*paths[:5], invalid_path, *paths[5:]])
    expect(page.locator("footer summary")).to_have_text("Uploads: 1 failed, 8 stored")
    expect(page.locator("footer li").first).to_contain_text("invalid.png")
    click_button(page, "Clear finished")

    open_view(page, f"analyse/predict?model={study.model.id}")
    page.get_by_label("Kind of prediction").select_option("Contrast of labelled sets")
    # JavaScript would list these labels in ascending order, which reverses the contrast.
    for index, (label, name) in enumerate([("100", "bright"), ("20", "dark")]):
        entry = page.locator(".entry").nth(index)
        fill_fields(entry, {"Label of the set": label, "Filter": f"{browser.name}-{name}"})
        click_button(entry, "Choose all shown")
    save_screenshot(page, "predict-sets")
    click_button(page, "Predict")
    (contrast,) = wait_for_result(page, harness).summary["contrasts"]
    assert (contrast["a_stimuli"], contrast["b_stimuli"]) == (4, 4)
    assert contrast["name"] == "100 vs 20"


def test_maps_without_windows_link_to_the_summary_of_their_level(page, harness, study):
    evaluation = harness.client.evaluate(model=study.model, recordings=[study.test_recording])
    maps = harness.client.maps(evaluation=evaluation, method="weights")
    open_view(page, f"results/{maps.id}")
    page.get_by_role("link", name="Summarise across subjects").click()
    expect(page.get_by_label("Array", exact=True)).to_have_value("level")


def test_url_selects_the_kind_of_prediction(page, study):
    open_view(page, f"analyse/predict?model={study.model.id}&stimuli={study.test_video}")
    expect(page.get_by_label("Kind of prediction")).to_have_value("Amplitudes of clips or images")


def test_name_of_uploaded_features_is_encoded_in_links(page, harness):
    stimulus = harness.client.create_stimulus("encoded name", 3)
    harness.client.upload_features(np.eye(3), stimulus, "sound + words", 1)
    open_view(page, "results/uploaded:sound + words")
    page.get_by_role("link", name="Fit a model").click()
    expect(page.get_by_label("Network", exact=True).first).to_have_value("uploaded:sound + words")


@pytest.mark.chromium_only
def test_clip_list_takes_labels_from_text_or_directories(page, harness):
    allow_errors(page, "422")
    name = harness.client.get(f"/videos/{harness.create_video(3)[0]}")["name"]
    open_view(page, "analyse/train")
    lines = [f"day/{name}, 0", f"day/{name}\t1", f"walk/{name} 7", f"run/{name}", f"{name} 2"]
    for split in ("train", "validation"):
        page.get_by_label(f"{split} clips").fill("\n".join(lines))
    with page.expect_request("**/networks/train") as request:
        page.locator("form button.primary").click()
    labels = [clip["label"] for clip in request.value.post_data_json["train"]]
    assert labels == ["0", "1", "walk", "run", "2"]


def test_every_view_fits_a_phone(page, harness, study):
    page.set_viewport_size(PHONE_VIEWPORT)
    open_view(page, "analyse")
    analysis_routes = list_tab_routes(page, "Analyses")
    expected_routes = [f"analyse/{analysis.name}" for analysis in ANALYSES.values()]
    assert sorted(analysis_routes) == sorted(expected_routes)
    open_view(page, "data")
    for route in (*list_tab_routes(page, "Collections"), *analysis_routes, "results", "server"):
        open_view(page, route)
        expect(page.locator("h1")).to_have_text(route.partition("/")[0].title())
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    open_view(page, "jobs")
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
