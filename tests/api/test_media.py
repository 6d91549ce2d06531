"""Sound files, still images and transcripts, through a real server."""

import json

import numpy as np
import pytest
from PIL import Image
from sqlalchemy import update
from typer.testing import CliRunner

from cinevox import JobFailed, Refused
from cinevox.cli import app
from cinevox.datasets.transfer import upload_dataset
from cinevox.study.file import read_study
from cinevox_services.db.models import Video
from cinevox_services.storage.verification import verify_objects
from tests.support.corruption import corrupt_object
from tests.support.harness import assert_problem_response, on_both_deployments
from tests.support.simulation import simulate_bold
from tests.support.sounds import generate_melody, write_sound

LANGUAGE_MODEL = {"network": "transcript:distilbert/distilgpt2"}
SUBTITLES = "1\n00:00:01,000 --> 00:00:03,000\n<i>Who goes</i>\n"


def write_words(path, words):
    """Write a table with one word in each second."""
    rows = (f"{index + 0.25}\t0.5\t{word}\n" for index, word in enumerate(words))
    path.write_text("onset\tduration\tword\n" + "".join(rows))
    return path


@pytest.mark.long
def test_model_of_sound_and_words_outlives_its_transcript(harness, tmp_path):
    client, runs, videos = harness.client, [], []
    for seed in range(2):
        samples, indicators = generate_melody(100, seed, 8000)
        is_cat = np.random.default_rng(seed + 10).integers(0, 2, 100)
        video = client.upload_video(write_sound(tmp_path / f"story{seed}.wav", samples, rate=8000))
        if not seed:
            with pytest.raises(Refused, match=r"no transcript of story0\.wav"):
                client.features(video=video, **LANGUAGE_MODEL)
        client.upload_transcript(
            write_words(tmp_path / "a.tsv", np.where(is_cat, "cat", "")), video
        )
        responses = simulate_bold(np.column_stack([indicators, is_cat]), np.arange(100), offset=0.5)
        responses += np.random.default_rng(seed).normal(0, 0.01, responses.shape)
        (events := tmp_path / "events.tsv").write_text(f"onset\tstim_file\n0\tstory{seed}.wav\n")
        runs.append(client.upload_recording(responses, "listener", events=events, tr=1))
        videos.append(video)
    item = client.get(f"/videos/{video}")
    assert (item["kind"], item["duration"], item["has_sound"]) == ("sound", 100, True)
    with pytest.raises(Refused, match=r"requires frames, but story0\.wav .* is a sound file"):
        client.fit(recordings=runs[:1], network="vgg16")

    features = {"sound": "audio-spectrum", "words": LANGUAGE_MODEL}
    model = client.fit(recordings=runs[:1], features=features, hemodynamics="canonical")
    evaluation = client.evaluate(model=model, recordings=runs[1:])
    assert evaluation.array("r").min() > 0.8
    labels = np.array(evaluation.summary["features"])
    assert labels[evaluation.array("r2_split").argmax(0)].tolist() == ["sound", "sound", "words"]
    assert "64 mel bands" in harness.http.get(f"/results/{model.id}/report").text
    copy = client.upload_recording(responses, "listener", video=videos[0], tr=1)
    with pytest.raises(Refused, match="training"):
        client.evaluate(model=model, recordings=[copy])

    (subtitles := tmp_path / "a.srt").write_text(SUBTITLES)
    client.upload_transcript(subtitles, videos[0])
    assert client.evaluate(model=model, recordings=runs[1:]).id == evaluation.id
    replacement = client.upload_transcript(subtitles, videos[1])
    updated = client.evaluate(model=model, recordings=runs[1:])
    assert updated.array("r")[2] < 0.5 < updated.array("r")[:2].min()
    assert "word times of story1.wav are approximate" in " ".join(updated.notes)
    assert "earlier transcript of story0.wav" in " ".join(updated.notes)
    assert "earlier transcript" not in " ".join(evaluation.notes)
    assert_problem_response(harness.http.delete(f"/transcripts/{replacement}"), 409)

    # Sound files have no frames, so the timescale can only come from the model's own features.
    sound_model = client.fit(recordings=runs[:1], network="audio-spectrum")
    sound_evaluation = client.evaluate(model=sound_model, recordings=runs[1:])
    maps = client.maps(evaluation=sound_evaluation, timescale=True, min_r=0.8)
    assert maps.array("timescale")[:2].max() < 1


@on_both_deployments
def test_transcript_is_replaced_repaired_and_deleted(harness, tmp_path):
    client, objects = harness.client, harness.list_objects()
    stimulus = client.create_stimulus("narration", 10)
    (subtitles := tmp_path / "a.srt").write_text(SUBTITLES)
    first = client.upload_transcript(subtitles, stimulus)
    ((key,),) = harness.run_query(f"SELECT key FROM blobs WHERE owner = '{first}'")
    corrupt_object(harness.backend.settings.store_url, key)
    assert len(verify_objects(harness.backend, first).errors) == 1
    second = client.upload_transcript(subtitles, stimulus, offset=1)
    subtitles.write_text(SUBTITLES.replace("<i>", ""), newline="\r\n")
    assert client.upload_transcript(subtitles, stimulus) == first
    items = client.items("transcripts", video=stimulus)
    assert {item["id"]: item["is_current"] for item in items} == {first: True, second: False}
    assert harness.http.get(f"/transcripts/{first}/words").json()["items"] == [
        {"word": "Who", "onset": 1, "duration": 1},
        {"word": "goes", "onset": 2, "duration": 1},
    ]
    with pytest.raises(Refused, match="span 21 to 22 s, but the stimulus lasts 10 s"):
        client.upload_transcript(subtitles, stimulus, offset=20)
    assert_problem_response(harness.http.delete(f"/stimuli/{stimulus}"), 409)
    for route in (f"/transcripts/{first}", f"/transcripts/{second}", f"/stimuli/{stimulus}"):
        client.delete(route)
    assert harness.list_objects() == objects


def test_video_without_sound_is_rejected_with_or_without_a_record(harness):
    video, _ = harness.create_video(3)
    with pytest.raises(Refused, match="has no audio stream"):
        harness.client.features(video=video, network="audio-spectrum")
    with harness.backend.database.begin_write() as session:
        session.execute(update(Video).filter_by(id=video).values(has_sound=None))
    with pytest.raises(JobFailed, match="has no audio stream"):
        harness.client.features(video=video, network="audio-spectrum")


def test_still_image_is_stored_and_not_analyzed(harness, tmp_path):
    client = harness.client
    Image.new("RGB", (30, 20), "teal").save(path := tmp_path / "a.png")
    item = client.get(f"/videos/{client.upload_video(path)}")
    assert (item["kind"], item["width"], item["height"]) == ("image", 30, 20)
    response = harness.http.get(f"/videos/{item['id']}/content")
    assert (response.content, response.headers["content-type"]) == (path.read_bytes(), "image/png")
    with pytest.raises(Refused, match="is a still image"):
        client.features(video=path, network="vgg16")
    with pytest.raises(Refused, match="is a still image"):
        client.upload_recording(np.ones((30, 2)), "s", video=path, tr=1)
    client.delete(f"/videos/{item['id']}")


def test_command_and_study_file_store_the_same_transcript(harness, tmp_path):
    words = write_words(tmp_path / "words.tsv", ["NA", "null"])
    np.save(tmp_path / "run.npy", np.random.default_rng(0).normal(size=(30, 2)))
    (tmp_path / "study.toml").write_text("""
        stimuli.podcast = { duration = 30, transcript = "words.tsv" }
        runs = [{ subject = "s", file = "run.npy", tr = 1, video = "podcast" }]
    """)
    dataset = read_study(tmp_path / "study.toml").read_dataset()
    (stimulus,) = upload_dataset(harness.client, dataset).videos.values()
    (transcript,) = harness.client.items("transcripts", video=stimulus)
    environment = {"CINEVOX_URL": harness.server.url, "CINEVOX_API_KEY": harness.server.key}
    arguments = ["upload", "transcript", str(words), "--video", stimulus, "--json"]
    assert json.loads(CliRunner().invoke(app, arguments, env=environment).stdout) == transcript
    assert transcript["word_count"] == 2
