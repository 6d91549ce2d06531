"""The web page's upload queue and upload forms."""

import hashlib

import numpy as np
import pytest

from tests.support import brains
from tests.support.browser import (
    allow_errors,
    click_button,
    expect,
    fill_fields,
    open_view,
    save_screenshot,
)
from tests.support.videos import write_quadrant_video

pytest_plugins = ["tests.support.browser_fixtures"]

CHUNK_BYTES = 8 * 2**20
IS_UNLOAD_BLOCKED = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"


def find_recording(harness, subject):
    (recording,) = (run for run in harness.client.items("recordings") if run["subject"] == subject)
    return recording


@pytest.mark.browser_core
def test_rejected_upload_outlives_the_view_and_no_value_carries_over(
    page, harness, browser, tmp_path
):
    video_name, subject = f"<img src=x onerror=alert(1)>{browser.name}.mp4", f"=1+{browser.name}"
    video_path, _ = write_quadrant_video(tmp_path / video_name, 30, seed=sum(browser.name.encode()))
    mask = np.arange(24).reshape(2, 3, 4) < 10
    values = np.random.default_rng(0).normal(100, 1, (22, 10))
    series_path = brains.write_nifti_series(tmp_path / "bold.nii.gz", values, mask, 1.317)
    allow_errors(page, "422")
    open_view(page, "data/videos")
    page.get_by_label("Choose videos").set_input_files(video_path)
    open_view(page, "data/recordings")
    page.get_by_label("Choose a recording").set_input_files(series_path)
    page.get_by_label("Video", exact=True).select_option(label=video_name)
    page.get_by_label("Mask").set_input_files(brains.write_nifti_volume(tmp_path / "v1.nii", mask))
    fill_fields(page, {"Subject": subject, "Onset (s)": "900"})
    page.get_by_role("button", name="Upload a recording").dblclick()
    for label in ("Choose a recording", "Subject", "Video", "Onset (s)", "Mask"):
        expect(page.get_by_label(label, exact=True)).to_have_value("")

    open_view(page, "data/videos")
    page.get_by_label("Choose videos").set_input_files(video_path)
    open_view(page, "jobs")
    panel = page.get_by_role("region", name="Uploads")
    expect(panel.get_by_role("alert")).to_contain_text("its video ends at 930 s")
    save_screenshot(page, "upload-rejected")
    assert page.evaluate(IS_UNLOAD_BLOCKED)

    panel.get_by_role("link", name="Edit").click()
    expect(page.get_by_label("Subject", exact=True)).to_have_value(subject)
    fill_fields(page, {"Onset (s)": "1.5"})
    click_button(page, "Upload a recording")
    cells = page.locator("tr", has_text=subject).locator("td:not(:first-child, :last-child)")
    expect(cells).to_have_count(8)
    *texts, size = cells.all_inner_texts()
    assert [text.strip() for text in texts] == [
        *(subject, video_name, "1.5", "v1.nii", "22", "10", "1.317")
    ]
    number, unit = size.split()
    size_bytes = find_recording(harness, subject)["size_bytes"]
    assert float(number) * {"B": 1, "kB": 1000}[unit] == pytest.approx(size_bytes, rel=0.005)
    expect(panel.get_by_role("alert")).to_have_count(0)
    assert not page.evaluate(IS_UNLOAD_BLOCKED)
    save_screenshot(page, "upload-stored")


@pytest.mark.browser_core
def test_upload_resumes_after_a_dropped_connection(proxied_page, proxy, harness, browser, tmp_path):
    page, path, subject = proxied_page, tmp_path / "large.npy", f"resumed-{browser.name}"
    np.save(path, np.random.default_rng(0).standard_normal((100, 22_000), np.float32))
    video, _ = harness.create_video(100)
    open_view(page, "data/recordings")
    page.get_by_label("Choose a recording").set_input_files(path)
    page.get_by_label("Video", exact=True).select_option(video)
    fill_fields(page, {"Subject": subject, "TR (s)": "1"})
    proxy.blocked_request = f"Upload-Offset: {CHUNK_BYTES}".encode()
    click_button(page, "Upload a recording")
    open_view(page, "results")
    expect(page.locator("footer li")).to_contain_text("Retrying")
    save_screenshot(page, "upload-retrying")
    assert page.evaluate(IS_UNLOAD_BLOCKED)

    # A restart at offset 0 cannot succeed.
    proxy.blocked_request = b"Upload-Offset: 0"
    expect(page.locator("footer").get_by_text("Stored", exact=True)).to_be_visible()
    recording = find_recording(harness, subject)
    assert recording["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    harness.client.delete(f"/recordings/{recording['id']}")


def test_transcript_and_exported_model_are_uploaded(page, harness, study, tmp_path):
    video, _ = harness.create_video(4)
    (subtitles := tmp_path / "speech.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nA b c\n")
    open_view(page, "data/transcripts")
    page.get_by_label("Choose a transcript").set_input_files(subtitles)
    page.get_by_label("Video or stimulus").select_option(video)
    click_button(page, "Upload a transcript")
    expect(page.locator("footer").get_by_text("Stored", exact=True)).to_be_visible()
    assert harness.client.get(f"/transcripts?video={video}")["items"][0]["word_count"] == 3

    response = harness.http.get(f"/models/{study.model.id}/export").raise_for_status()
    (model_path := tmp_path / "model.safetensors").write_bytes(response.content)
    open_view(page, "data/models")
    page.get_by_label("Choose model files").set_input_files(model_path)
    page.locator("footer").get_by_role("link", name="Open").click()
    expect(page.get_by_role("link", name="Predict", exact=True)).to_be_visible()
