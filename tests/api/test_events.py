"""Events that reference one video several times, through the API and the BIDS importer."""

import numpy as np
import pytest

from cinevox import Refused
from cinevox.datasets.layouts import read_dataset
from cinevox.datasets.transfer import upload_dataset
from tests.support import brains, replicas
from tests.support.videos import write_quadrant_video


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "sixty-seconds.mp4"
    write_quadrant_video(path, 60, 1401)
    return path


@pytest.fixture
def upload_rows(embedded_server, video_path, tmp_path):
    """Upload a run with rows of (onset, duration, extra cell), and return the recording."""
    video_id = embedded_server.client.upload_video(video_path)

    def upload_run(rows, extra_column="trial_type", stim_files=None):
        lines = [f"onset\tduration\t{extra_column}\tstim_file"] + [
            "\t".join(map(str, [*row, stim_file]))
            for row, stim_file in zip(rows, stim_files or [video_id] * len(rows), strict=True)
        ]
        (tmp_path / "events.tsv").write_text("\n".join(lines))
        values = np.random.default_rng(0).normal(size=(int(sum(rows[-1][:2])), 3))
        recording_id = embedded_server.client.upload_recording(
            values, "events", tr=1, time_axis=0, events=tmp_path / "events.tsv"
        )
        return embedded_server.client.get(f"/recordings/{recording_id}")

    return upload_run


def get_event_intervals(recording):
    return [(event["onset"], event["start"], event["duration"]) for event in recording["events"]]


def test_consecutive_blocks_that_cover_the_video_are_one_presentation(upload_rows):
    recording = upload_rows([(4 + 10 * index, 10, f"block{index}") for index in range(6)])
    assert get_event_intervals(recording) == [(4, 0, 60)]
    assert "stim_start" in recording["notes"][0]


@pytest.mark.parametrize("onsets", [(5, 30, 55), (0, 20)])
def test_blocks_that_may_be_parts_or_repetitions_are_rejected(upload_rows, onsets):
    with pytest.raises(Refused, match=r"sixty-seconds.mp4, which lasts 60 s.*`stim_start`"):
        upload_rows([(onset, 20, "block") for onset in onsets])


@pytest.mark.parametrize(("column", "starts"), [("stim_start", (0, 0)), ("start", (0, 20))])
def test_explicit_starts_are_used(upload_rows, column, starts):
    recording = upload_rows([(5, 20, starts[0]), (30, 20, starts[1])], column)
    assert get_event_intervals(recording) == [(5, starts[0], 20), (30, starts[1], 20)]


@pytest.mark.parametrize(
    ("duration", "event_count", "note_count"), [(60, 2, 0), (50, 2, 0), (20, 4, 1)]
)
def test_repetitions_start_at_zero(upload_rows, duration, event_count, note_count):
    onsets = range(0, event_count * duration, duration)
    recording = upload_rows([(onset, duration, "clip") for onset in onsets])
    assert get_event_intervals(recording) == [(onset, 0, duration) for onset in onsets]
    assert len(recording["notes"]) == note_count


def test_two_paths_do_not_resolve_to_one_video(upload_rows):
    rows, name = [(0, 60, "a"), (60, 60, "b")], "sixty-seconds.mp4"
    with pytest.raises(Refused, match=f"faces/{name}.*scenes/{name}"):
        upload_rows(rows, stim_files=[f"faces/{name}", f"scenes/{name}"])
    assert len(upload_rows(rows, stim_files=[f"faces\\{name}", name])["events"]) == 2


def test_bids_blocks_are_resolved_by_the_server(embedded_server, video_path, tmp_path):
    (tmp_path / "stimuli").symlink_to(video_path.parent)
    (tmp_path / "sub-01/func").mkdir(parents=True)
    values = np.random.default_rng(0).normal(size=(32, 40))
    brains.write_nifti_series(
        tmp_path / "sub-01/func/sub-01_task-a_bold.nii", values, replicas.BRAIN_MASK, 2
    )
    rows = "".join(f"{onset}\t30\t{video_path.name}\n" for onset in (2, 32))
    (tmp_path / "task-a_events.tsv").write_text(f"onset\tduration\tstim_file\n{rows}")
    uploaded = upload_dataset(embedded_server.client, read_dataset("bids", tmp_path))
    (recording_id,) = uploaded.recordings.values()
    assert get_event_intervals(embedded_server.client.get(f"/recordings/{recording_id}")) == [
        (2, 0, 60)
    ]
