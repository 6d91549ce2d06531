"""Label tables in the layouts that neuroimaging tools write."""

import json

import numpy as np
import pytest

from cinevox_science import InputError
from cinevox_science.formats.atlas import read_atlas
from cinevox_science.formats.label_tables import read_label_table
from cinevox_science.geometry.regions import resolve_groups

NAMES = ["V1", "Frontal Pole", "Area 44"]


def format_rows(template, header="", start=1):
    entries = enumerate(NAMES, start)
    rows = (template.format(label=label, row_index=label - 1, name=name) for label, name in entries)
    return header + "\n".join(rows) + "\n"


def format_fsl_xml(atlas_type, start):
    header = (
        '<?xml version="1.0" encoding="ISO-8859-1"?>\n<atlas version="1.0"><header><name>A</name>'
        f"<type>{atlas_type}</type></header><data>"
    )
    rows = format_rows('<label index="{label}" x="48" y="94" z="35">{name}</label>', header, start)
    return rows + "</data></atlas>"


LAYOUTS = {
    "JSON list": json.dumps(NAMES),
    "JSON object": json.dumps(dict(enumerate(NAMES, 1))),
    "JSON by name": json.dumps({name: label for label, name in enumerate(NAMES, 1)}),
    "nilearn": json.dumps(["Background", *NAMES]),
    "lines": format_rows("{name}"),
    "lines from 0": format_rows("{name}", "Background\n"),
    "BIDS": format_rows("{label}\t{name}\t#ff0000\t{row_index}", "index\tname\tcolor\tmapping\n"),
    "color first": format_rows("#ff000{label}\t{name}\t{label}", "color\tname\tindex\n"),
    "BIDS abbreviation": format_rows("{label}\tA{label}\t{name}", "index\tabbreviation\tname\n"),
    "FreeSurfer": format_rows(
        "{label}   {name}\t 25{label} 0   0 0", "#No. Label Name:  R G B A\n\n0  Unknown  0 0 0 0\n"
    ),
    "FreeSurfer with tissue type": format_rows("{label} {name} 25{label} 0 0 0 1"),
    "Yeo": format_rows("  {label}  {name}  120  18 134   0", "  0   NONE   0   0   0   0\n"),
    "Schaefer": format_rows("{label}\t{name}\t{label}\t18\t131\t0"),
    "tab before colors": format_rows("{label}\t{name}\t255 0 {label} 0"),
    "FSLeyes": format_rows("{label} 0.47059 0.0 1 {name}"),
    "ITK-SNAP": format_rows('{label} 255 0 0 1 1 1 "{name}"', '0 0 0 0 0 0 0 "Clear Label"\n'),
    "FSL label": format_fsl_xml("Label", 1),
    "FSL probabilistic": format_fsl_xml("Probabilistic", 0),
    "FSL misspelled": format_fsl_xml("Probabalistic", 0),
    "Workbench": format_rows("{name}\n{label} 100 20 13{label} 255"),
    "spaces": format_rows("{label} {name}"),
    "spaces with header": format_rows('{label} "{name}" red', "index name color\n"),
    "label last": format_rows("{name} {label}"),
    "name first": format_rows("{name},{label}.0", "name,index\n"),
    "title": format_rows('{label};"{name}"', "Atlas 2024\n\nindex;name\n") + ";\n",
    "commented header": format_rows("{label},A{label},{name}", "# index,abbreviation,name\n"),
    "pandas": format_rows("{row_index},{label},{name}", ",index,name\n"),
    "pandas without header": format_rows("{row_index},{label},{name}"),
    "pandas series": format_rows("{row_index},{name}", ",0\n"),
    "pandas series from 0": format_rows("{label},{name}", ",0\n0,Background\n"),
    "pandas column": format_rows("{name}", "name\n"),
    "pandas unnamed column": format_rows("{name}", "0\n"),
    "pandas records": json.dumps(
        [{"index": label, "name": name} for label, name in enumerate(NAMES, 1)]
    ),
    "pandas JSON": json.dumps(
        {"index": {"0": 1, "1": 2, "2": 3}, "name": dict(enumerate(NAMES))},
    ),
    "R": format_rows('"{label}" {label} "{name}"', '"index" "name"\n'),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_layout_maps_labels_to_names(layout, newline):
    names = read_label_table(LAYOUTS[layout].replace("\n", newline), {0, 1, 2, 3})
    assert [names[label] for label in (1, 2, 3)] == NAMES


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("FAG\tPrecentral_L\t2001\nFAD\tPrecentral_R\t2002\n", (2001, 2002)),
        ("1 Precentral_L 2001\n2 Precentral_R 2002\n", (2001, 2002)),
        ("1 Precentral_L 2001\n2 Precentral_R 2002\n", (1, 2)),
        ("1 Precentral_L 1\n2 Precentral_R \n3 Frontal_L 3\n", (1, 2)),
        ("INDEX\tKEYVALUE\tLABEL\n1\t1\tPrecentral_L\n2\t1010\tPrecentral_R\n", (1, 1010)),
        ('["Background", "Precentral_L", "Precentral_R"]', (2001, 2002)),
        (
            "<atlas><data><label><index>2001</index><name>Precentral_L</name></label>"
            "<label><index>2002</index><name>Precentral_R</name></label></data></atlas>",
            (2001, 2002),
        ),
    ],
)
def test_aal_layouts_use_the_column_that_matches_the_atlas(text, labels):
    names = read_label_table(text, {0, *labels})
    assert [names[label] for label in labels] == ["Precentral_L", "Precentral_R"]


@pytest.mark.parametrize(
    "template", ["{name}", "{label} {name}", "{label}\t{name}", "{label} {name} 9 9 9 0"]
)
@pytest.mark.parametrize(
    "expected",
    [
        ["Area 2", "Area 1", "Area 3"],
        ["V1", "4", "3b", "MST", "44"],
        ["Cingulate Gyrus, anterior", "Cingulate Gyrus, posterior", "Heschl's Gyrus (H1)"],
        ["Area 17", "Lobule 6", "Insula"],
        ["other", "NA", "3rd Ventricle"],
    ],
)
def test_numbers_and_punctuation_are_preserved_in_names(template, expected):
    text = "\n".join(
        template.format(label=label, name=name) for label, name in enumerate(expected, 1)
    )
    assert read_label_table(text, range(len(expected) + 1)) == dict(enumerate(expected, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["V1", "V2"]', "lists 2 names.* 3 labels"),
        ('["V1", "V2", "V3", "V4"]', "lists 4 names.* 3 labels"),
        ('["Background", "V1", "V2"]', "lists 3 names, starting with 'Background'"),
        ("", "lists 0 names"),
        ("[1, 2, 3]", "not a number"),
        ("1\n2\n3\n", "numbers"),
        ("1 255 0 0\n2 0 255 0\n3 0 0 255\n", "numbers"),
        ("index,name\n1,10\n2,20\n3,30\n", "numbers"),
        ("1,V1\n2,V2\n2,V3\n3,MT\n", "label 2 twice"),
        ('{"1": "V1", "2": "V2", "2": "V3", "3": "MT"}', "label 2 twice"),
        ("0,V1\n1,V2\n2,MT\n", "no name for the label 3"),
        ("0,V1\n1,V2\n2,MT\n3,MST\n", "label 0 the name 'V1'"),
        ("1 V1 3\n2 V2 1\n3 MT 2\n", "Columns 1 and 3"),
        ("1,Gyrus, anterior\n2,V2\n3,MT\n", "Quote names"),
        (format_fsl_xml("", 0), "<type>"),
        ('["\\ud800", "b", "c"]', "surrogate"),
        ("[" * 200_000, "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_ambiguous_table_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        read_label_table(text, {0, 1, 2, 3})


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ('["V1", "MT", "V1"]', ["V1 (label 1)", "MT", "V1 (label 3)"]),
        ("index,name,hemisphere\n1,V1,L\n2,MT,L\n3,V1,R\n", ["L_V1", "MT", "R_V1"]),
        ("ctx-lh-V1\nMT\nctx-rh-V1\n", ["ctx-lh-V1", "MT", "ctx-rh-V1"]),
    ],
)
def test_duplicate_names_are_disambiguated_and_grouped(tmp_path, names, expected):
    np.save(tmp_path / "atlas.npy", [3, 0, 1, 2])
    atlas = read_atlas(tmp_path / "atlas.npy", names=names)
    assert (atlas.regions, atlas.labels.tolist()) == (expected, [2, -1, 0, 1])
    assert resolve_groups(atlas.regions, {"early": ["V1"]}) == {"early": expected[::2]}
