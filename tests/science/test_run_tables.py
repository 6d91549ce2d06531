"""Parsing of events tables and confounds tables."""

import numpy as np
import pytest

from cinevox_science import InputError
from cinevox_science.formats.confounds import read_confounds
from cinevox_science.formats.events import StimulusEventRow, read_events

MOTION_NAMES = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
NAMES = ["csf", *MOTION_NAMES, "trans_x_derivative1", "motion_outlier00"]
VALUES = np.random.default_rng(0).normal(size=(20, 9)).round(5)
ROWS = [NAMES, *VALUES.astype(str).tolist()]
ROWS[1][7] = "n/a"
FMRIPREP_TABLE = "\n".join(map("\t".join, ROWS))


@pytest.mark.parametrize(
    "text",
    [
        "onset\tduration\tstim_file\n1.5\t10\ta b.mp4\n12\t2\tn/a\n20\tn/a\tsub/c.mp4\n",
        "Run 1;;\r\n\r\nStim File;Onset;Duration\r\na b.mp4;1,5;10\r\n"
        ";;\r\ncross.png;12;2\r\nsub/c.mp4;20;0",
        'onset,duration,note,stim_file\n1.5,10,"two\nlines",a b.mp4\n9,1,,\n20,,,sub/c.mp4',
    ],
)
def test_non_video_events_are_skipped_with_a_note(text):
    events, notes = read_events(text)
    assert events == [
        StimulusEventRow("a b.mp4", 1.5, 0, 10),
        StimulusEventRow("sub/c.mp4", 20, 0, None),
    ]
    assert notes[0].startswith("1 ")


def test_invalid_event_error_reports_line_and_value():
    for row, message in (
        ("n/a\t1\ta.mp4", "Line 2 .* no onset"),
        ("1:30\t1\ta.mp4", "'1:30'"),
        ("1\t-1\ta.mp4", "'-1'"),
    ):
        with pytest.raises(InputError, match=message):
            read_events(f"onset\tduration\tstim_file\n{row}")


@pytest.mark.parametrize(
    ("columns", "first_cells", "second_cells", "expected_starts"),
    [
        ("stim_start", "0", "25", [0, 25]),
        ("Start", "0", "25", [0, 25]),
        ("start", "n/a", "25", [None, 25]),
        ("start\tstim_start", "7\t0", "8\t25", [0, 25]),
        ("start\tstim_start", "0\tn/a", "25\tn/a", [0, 25]),
        ("trial_type", "a\ufffd", "b\0", [None, None]),
    ],
)
def test_start_is_read_from_stim_start_or_start_column(
    columns, first_cells, second_cells, expected_starts
):
    events, _ = read_events(
        f"onset\tstim_file\t{columns}\n5\ta.mp4\t{first_cells}\n35\ta.mp4\t{second_cells}"
    )
    assert [event.start if event.has_start else None for event in events] == expected_starts


def test_start_equal_to_onset_is_rejected_unless_first_onset_is_zero():
    header = "onset\tstart\tstim_file\n"
    with pytest.raises(InputError, match=r"`start` equals `onset`.*`stim_start`"):
        read_events(f"{header}6\t6\ta.mp4")
    events, _ = read_events(f"{header}0\t0\ta.mp4\n30\t30\ta.mp4")
    assert [event.start for event in events] == [0, 30]


def test_undecodable_stim_file_is_rejected():
    with pytest.raises(InputError, match=r"Line 2 .* not UTF-8 in the stim_file 'caf"):
        read_events("onset\tstim_file\n0\tcaf\ufffd.mp4")


def test_confounds_default_to_motion_and_outlier_columns():
    values, names = read_confounds(FMRIPREP_TABLE, None)
    assert names == [*MOTION_NAMES, "motion_outlier00"]
    assert np.array_equal(values, VALUES[:, [1, 2, 3, 4, 5, 6, 8]])
    values, names = read_confounds(FMRIPREP_TABLE, ["*derivative1"])
    assert np.array_equal(values[1:], VALUES[1:, 7:8])
    assert np.isfinite(values).all()
    headerless = "\n".join("  " + "   ".join(f"{value:e}" for value in row) for row in VALUES)
    np.testing.assert_allclose(read_confounds(headerless, None)[0], VALUES)


def test_invalid_confounds_are_rejected():
    for text, columns, message in [
        (FMRIPREP_TABLE, ["white_matter"], "no column 'white_matter'; it has csf"),
        (FMRIPREP_TABLE.replace("rot_z", "yaw"), None, "does not contain the six motion"),
        (FMRIPREP_TABLE.replace(ROWS[5][2], "n/a"), None, "Line 6 .* trans_y"),
    ]:
        with pytest.raises(InputError, match=message):
            read_confounds(text, columns)


@pytest.mark.parametrize("column", ["duration", "stim_start", "start"])
def test_duplicate_events_column_is_rejected(column):
    with pytest.raises(InputError, match=f"two columns named '{column}'"):
        read_events(f"onset\tstim_file\t{column}\t{column}\n0\ta.mp4\t1\t2\n")
