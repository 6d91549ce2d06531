"""Recordings without geometry: arrays, containers and tables."""

import io

import h5py
import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from cinevox_science import InputError
from cinevox_science.formats import number_tables, recording
from cinevox_science.formats.confounds import read_confounds
from cinevox_science.formats.tables import read_table
from cinevox_science.geometry.space import has_same_voxels
from tests.support.brains import MATRIX_WRITERS, read_recording, write_mat73

VALUES = (100 * np.random.default_rng(0).normal(size=(50, 7))).astype(np.float32)


def read_text(directory, text, **options):
    (directory / "table").write_bytes(text.encode())
    return read_recording(directory / "table", tr=1.0, **options)


def format_lines(values=VALUES):
    return [",".join(f"{value:.9g}" for value in row) for row in values]


@pytest.mark.parametrize("name", MATRIX_WRITERS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_format_is_read_in_both_orientations(tmp_path, monkeypatch, name, is_transposed):
    monkeypatch.setattr(recording, "BLOCK_ELEMENT_COUNT", 120)
    values = VALUES.copy()
    values[3, 2] = np.nan
    MATRIX_WRITERS[name](tmp_path / name, values.T.copy() if is_transposed else values)
    for options in (
        {"matches_stimulus": lambda volume_count, _: volume_count == 50},
        {"time_axis": int(is_transposed)},
    ):
        np.testing.assert_array_equal(read_recording(tmp_path / name, tr=1.0, **options)[1], values)


def test_ambiguous_variable_error_lists_arrays(tmp_path):
    write_mat73(tmp_path / "a.mat", rt=VALUES, rv=VALUES[:20])
    for variable in (None, "other"):
        with pytest.raises(InputError, match=r"rt \(50, 7\), rv \(20, 7\)"):
            read_recording(tmp_path / "a.mat", tr=1.0, variable=variable)
    assert np.array_equal(read_recording(tmp_path / "a.mat", tr=1.0, variable="rv")[1], VALUES[:20])


def test_non_utf8_hdf5_dataset_name_is_escaped(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file[b"r\xe9ponses"] = VALUES
    series, values = read_recording(tmp_path / "a.h5", tr=1.0)
    assert series.variable == r"r\xe9ponses"
    np.testing.assert_array_equal(values, VALUES)


def test_external_storage_and_pickles_are_rejected(tmp_path):
    MATRIX_WRITERS["a.h5"](tmp_path / "external.h5", VALUES)
    VALUES.tofile(tmp_path / "external.raw")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["link"] = h5py.ExternalLink(tmp_path / "external.h5", "run/bold")
        file.create_dataset("raw", (50, 7), "f4", external=[(tmp_path / "external.raw", 0, 1400)])
        layout = h5py.VirtualLayout((50, 7), "f4")
        layout[:] = h5py.VirtualSource(tmp_path / "external.h5", "run/bold", (50, 7))
        file.create_virtual_dataset("virtual", layout)
    for variable, message in (
        ("link", "no array"),
        ("raw", "other files"),
        ("virtual", "other files"),
    ):
        with pytest.raises(InputError, match=message):
            read_recording(tmp_path / "a.h5", tr=1.0, variable=variable)
    np.savez(tmp_path / "a.npz", bold=np.array([[{}, {}], [{}, {}]]))
    with pytest.raises(InputError, match="no array of numbers"):
        read_recording(tmp_path / "a.npz", tr=1.0)


@settings(max_examples=300)
@given(
    separators=st.sampled_from([",", ";", "\t", " ", ";,", "\t,"]),
    header=st.sampled_from([None, "names", "from 0", "from 1", "labels"]),
    row_index=st.sampled_from([None, "time", "", "unnamed", "R", "names"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    options=st.sets(st.sampled_from(["bom", "title", "blank", "quoted", "trailing", "integer"])),
    column_count=st.integers(3, 7),
)
def test_values_are_independent_of_table_dialect(
    tmp_path_factory, separators, header, row_index, newline, options, column_count
):
    is_integer = "integer" in options
    expected = (VALUES.round() if is_integer else VALUES)[:, :column_count]
    header = "from 1" if header == "labels" and is_integer else header
    delimiter, decimal_separator = separators[0], separators[1:] or "."
    rows = [[f"{value:.9g}" for value in row] for row in expected]
    if row_index is not None:
        template = {"time": "{:.2f}", "names": "scan{:.0f}"}.get(row_index, "{:.0f}")
        step = 1.317 if row_index == "time" else 1
        rows = [[template.format(index * step), *row] for index, row in enumerate(rows)]
    rows = [[cell.replace(".", decimal_separator) for cell in row] for row in rows]
    if header:
        start, step = {"from 1": (1, 1), "labels": (1001, 3)}.get(header, (0, 1))
        prefix = "v" if header == "names" else ""
        names = [f"{prefix}{start + index * step}" for index in range(column_count)]
        index_headers = {"": [""], "unnamed": ["Unnamed: 0"], "names": ["name"], "time": ["time"]}
        rows.insert(0, index_headers.get(row_index, []) + names)
    is_quoted = "quoted" in options or delimiter == " "
    lines = [delimiter.join(f'"{cell}"' if is_quoted else cell for cell in row) for row in rows]
    lines = [line + delimiter * ("trailing" in options) for line in lines]
    if "blank" in options:
        lines = ["", *lines[:9], "", *lines[9:], "", ""]
    lines = ["Responses"] * ("title" in options) + lines
    note(lines[:4])
    text = "\ufeff" * ("bom" in options) + newline.join(lines)
    np.testing.assert_array_equal(read_text(tmp_path_factory.getbasetemp(), text)[1], expected)


@pytest.mark.parametrize("block_character_count", [1, 1000, 10**6])
def test_cells_are_converted_exactly_as_by_float(tmp_path, monkeypatch, block_character_count):
    monkeypatch.setattr(number_tables, "_BLOCK_CHARACTER_COUNT", block_character_count)
    # At the midpoint of two float32 values, an error in the last float64 bit changes the rounding.
    midpoints = (VALUES.astype(float) + np.nextafter(VALUES, np.inf)) / 2
    rows = [list(map(repr, row)) for row in midpoints.tolist()]
    rows[10] = ["-0", "1", "9007199791611905", "4", "5", "6", "7"]
    rows[30] = ["NaN", "1e39", "-inf", "1e-50", "+.5", "5.", "2 "]
    rows[20][0] = "-nan"
    rows[45][:2] = ["1\N{NO-BREAK SPACE}", "1_0"]
    with np.errstate(over="ignore"):
        expected = np.array([list(map(float, row)) for row in rows], np.float32)
    _, values = read_text(tmp_path, "\n".join(map(",".join, rows)))
    assert values.tobytes() == expected.tobytes()


def test_tab_in_a_comma_separated_row_does_not_shift_later_values(tmp_path):
    lines = format_lines()
    lines[5] += "\t"
    np.testing.assert_array_equal(read_text(tmp_path, "\n".join(lines))[1], VALUES)


def test_block_of_booleans_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(number_tables, "_BLOCK_CHARACTER_COUNT", 1)
    with pytest.raises(InputError, match=r"Line 51, column 1 .* 'True'"):
        read_text(tmp_path, "\n".join([*format_lines(VALUES[:, :2]), "True,False"]))


def test_all_zero_first_volume_is_not_a_header(tmp_path):
    values = VALUES - VALUES[0]
    assert np.array_equal(read_text(tmp_path, "\n".join(format_lines(values)))[1], values)


def test_volumes_equal_to_a_numeric_header_are_retained(tmp_path):
    series, values = read_text(tmp_path, "0\n1.5\n0\n2.5\n0\n3.5\n")
    assert values.ravel().tolist() == [1.5, 0, 2.5, 0, 3.5]
    assert "read as a header" in series.notes[0]


def test_invalid_table_error_reports_line_number(tmp_path):
    rows = format_lines()
    timed_rows = [f"{2 * index},{row}" for index, row in enumerate(rows)]
    for lines, message in [
        ([*rows[:45], "1,2", *rows[45:]], "Line 46 .* 2 cells"),
        ([rows[0].partition(",")[2], *rows], "Line 1 .* 6 cells"),
        (["1,2", *rows], "Line 1 .* 2 cells"),
        ([*rows[:5], ",,,,,,", *rows[5:]], "Line 6 .* missing volume"),
        ([*rows[:5], "1,2,3,oops,5,6,7", *rows[5:]], "Line 6, column 4 .* 'oops'"),
        (["1,2,3,oops,5,6,7", *rows], "Line 1, column 4 .* 'oops'"),
        ([*rows[:5], '"1,234.5",2,3,4,5,6,7', *rows[5:]], "thousands"),
        ([*rows[:5], "Run 2,,,,,,", *rows[5:]], "Line 6 .*'Run 2'.* expected 7 numbers"),
        ([*timed_rows[:20], *timed_rows[21:]], "from 38 to 42 at line 21"),
        (["time,0,1,2"] * 2, "no data row"),
        (["Dear colleague,", "here are the data."], "not NIfTI"),
    ]:
        with pytest.raises(InputError, match=message):
            read_text(tmp_path, "\n".join(lines))


def test_retinotopy_table_equals_concatenated_arrays(public_data):
    directory = public_data / "retinotopy"
    expected = np.vstack([np.load(directory / f"{split}.npy") for split in ("train", "test")])
    np.testing.assert_allclose(
        read_recording(directory / "both-halves.tsv.gz", tr=1.317)[1],
        expected,
        rtol=1e-5,
        atol=1e-5,
    )


def test_reordered_columns_define_a_different_space(tmp_path):
    named, reordered, unnamed = (
        read_text(tmp_path, "\n".join([header, *format_lines(VALUES[:, :3])]))[
            0
        ].space.to_description()
        for header in ("V1,V2,MT", "MT,V2,V1", "")
    )
    assert has_same_voxels(named, unnamed)
    assert not has_same_voxels(named, reordered)


def is_near_50_volumes(volume_count, _):
    return 45 <= volume_count <= 60


def format_table(values, **options):
    text = io.StringIO()
    np.savetxt(text, values, "%.9g", **options)
    return text.getvalue()


VOXEL_RESPONSES = (1000 + 30 * np.random.default_rng(1).normal(size=(50, 23))).astype(np.float32)
# In Fortran order, as AFNI and FSL list the voxels of a mask.
IJK = np.delete(list(np.ndindex(3, 3, 3)), [2, 7, 8, 20], axis=0)[:, ::-1] + [30, 0, 11]
XYZ = IJK * [-2.5, 2.5, 3] + [80.25, -110.25, -40]
COORDINATES = {
    "ijk": IJK,
    "argwhere": IJK[:, ::-1],
    "xyz": XYZ,
    "ijk xyz": np.c_[IJK, XYZ],
    "index ijk": np.c_[IJK @ [1, 64, 4096], IJK],
}


@pytest.mark.parametrize("layout", COORDINATES)
@pytest.mark.parametrize("is_integer", [False, True])
@pytest.mark.parametrize("time_axis", [0, 1])
def test_coordinates_are_not_volumes(tmp_path, layout, is_integer, time_axis):
    expected = VOXEL_RESPONSES.round() if is_integer else VOXEL_RESPONSES
    table = np.r_[COORDINATES[layout].T, expected]
    text = format_table(table.T if time_axis else table)
    for options in ({}, {"matches_stimulus": is_near_50_volumes}, {"time_axis": time_axis}):
        series, values = read_text(tmp_path, text, **options)
        np.testing.assert_array_equal(values, expected)
        assert "coordinates" in series.notes[0]
    with pytest.raises(InputError, match="voxel coordinates"):
        read_text(tmp_path, text, time_axis=1 - time_axis)


def test_coordinate_rows_of_three_voxel_mask_are_excluded(tmp_path):
    text = format_table(np.r_[[[30, 31, 32], [8, 8, 8], [5, 5, 5]], VALUES[:, :3]])
    np.testing.assert_array_equal(read_text(tmp_path, text)[1], VALUES[:, :3])


def test_unsorted_and_named_coordinates_are_excluded(tmp_path):
    order = np.random.default_rng(0).permutation(len(IJK))
    responses, volume_names = VOXEL_RESPONSES.T, ",".join(map(str, range(50)))
    for table, header in [
        (np.c_[IJK[order], responses], ""),
        (np.c_[XYZ[order], responses], f"x,y,z,{volume_names}"),
        (np.c_[np.arange(23), XYZ[order], responses], f",x,y,z,{volume_names}"),
        (np.c_[responses, XYZ[order]], f"{volume_names},MNI_x,MNI_y,MNI_z"),
    ]:
        text = format_table(table, delimiter=",", header=header, comments="")
        np.testing.assert_array_equal(read_text(tmp_path, text)[1], VOXEL_RESPONSES)


@pytest.mark.parametrize("is_integer", [False, True])
def test_index_and_constant_voxels_are_not_coordinates(tmp_path, is_integer):
    expected = np.c_[np.zeros((50, 3)), VOXEL_RESPONSES.round() if is_integer else VOXEL_RESPONSES]
    for table in (expected, np.c_[np.arange(50), expected]):
        np.testing.assert_array_equal(read_text(tmp_path, format_table(table))[1], expected)


def test_few_integer_voxels_in_raster_order_by_chance_are_not_coordinates(tmp_path):
    expected = (VALUES[:, :4] / 50).round()
    expected[:3] = [[2, 0, -3, 2], [-1, 0, 0, 0], [-1, 0, 2, 2]]
    np.testing.assert_array_equal(read_text(tmp_path, format_table(expected))[1], expected)


def test_named_columns_are_not_transposed_to_fit_the_video(tmp_path):
    responses = VOXEL_RESPONSES.T
    header = " ".join(f"parcel_{index}" for index in range(50))
    for comments in ("", "# "):
        text = format_table(responses, header=header, comments=comments)
        with pytest.raises(InputError, match=r"23 rows do not match.*'parcel_0'.*`time_axis`"):
            read_text(tmp_path, text, matches_stimulus=is_near_50_volumes)
        np.testing.assert_array_equal(read_text(tmp_path, text, time_axis=1)[1], VOXEL_RESPONSES)
    text = format_table(responses, header=header.replace("parcel_", "t"), comments="")
    np.testing.assert_array_equal(read_text(tmp_path, text)[1], VOXEL_RESPONSES)
    with pytest.raises(InputError, match="the first 2 contain only integers"):
        read_text(
            tmp_path,
            format_table(np.c_[IJK[:, :2], responses]),
            matches_stimulus=is_near_50_volumes,
        )


@pytest.mark.parametrize("comments", ["# ", "#", "% "])
@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_commented_header_names_the_columns(tmp_path, comments, delimiter):
    def read_with_header(*names):
        table = np.c_[2.0 * np.arange(50), VALUES[:, :3]]
        header = delimiter.join(["time", *names])
        text = format_table(table, delimiter=delimiter, header=header, comments=comments)
        series, values = read_text(
            tmp_path, f"# Exported responses\n{text}", matches_stimulus=lambda *_: True
        )
        np.testing.assert_array_equal(values, VALUES[:, :3])
        return series.space.to_description()

    assert not has_same_voxels(
        read_with_header("V1", "V2", "MT"), read_with_header("MT", "V2", "V1")
    )


def test_prose_comment_does_not_exclude_a_column(tmp_path):
    text = format_table(VALUES[:, :3], header="subject one responses")
    np.testing.assert_array_equal(read_text(tmp_path, text)[1], VALUES[:, :3])


CONFOUND_NAMES = ["a_comp_cor_00", "a_comp_cor_01", "a_comp_cor_02", "a_comp_cor_03"]
CONFOUND_NAMES += ["trans-x", "trans-y", "FD[mm]"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a_comp_cor_0[0-2]", [0, 1, 2]),
        ("a-comp-cor-0[!1-2]", [0, 3]),
        ("a_comp_cor_0[^1-2]", [0, 3]),
        ("Trans-[X-Z]", [4, 5]),
        ("FD[mm]", [6]),
    ],
)
@pytest.mark.parametrize("comments", ["", "# "])
def test_confound_glob_patterns_select_columns(pattern, expected, comments):
    text = format_table(VALUES, header=" ".join(CONFOUND_NAMES), comments=comments)
    values, names = read_confounds(text, [pattern])
    assert names == [CONFOUND_NAMES[index] for index in expected]
    np.testing.assert_allclose(values, VALUES[:, expected], rtol=1e-7)


def test_commented_confound_header_without_motion_columns_selects_all():
    text = format_table(VALUES[:, :6], header="roll pitch yaw dS dL dP")
    np.testing.assert_allclose(read_confounds(text, None)[0], VALUES[:, :6], rtol=1e-7)


def test_table_rows_end_at_newlines_only_and_optional_columns_are_unique():
    text = "onset\tnote\tnote\n1\ta\x0cb\tc\u2028d\n"
    assert read_table(text, ["onset"], "table") == [(2, {"onset": "1", "note": "c\u2028d"})]
    with pytest.raises(InputError, match="two columns named 'note'"):
        read_table(text, ["onset"], "table", optional=["note"])
