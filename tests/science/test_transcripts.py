"""Subtitles and tables of timed words, as people and programs save them."""

import pysubs2
import pytest

from cinevox_science.errors import InputError
from cinevox_science.features.media_inputs import load_stimuli
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.formats.transcripts import INTERPOLATION_NOTE, read_transcript

SUBTITLE_WORDS = [
    ("Who", 1, 0.5),
    ("goes", 1.5, 0.5),
    ("there,", 2, 0.5),
    ("Zoé?", 2.5, 0.5),
    ("1984", 61, 1),
    ("No.", 62, 1),
    ("No.", 63, 1),
]
SRT = """1
00:00:01,000 --> 00:00:03,000
Who goes
there, Zoé?

2
00:01:01,000 --> 00:01:02,000
1984

3
00:01:02,000 --> 00:01:03,000
No.

4
00:01:03,000 --> 00:01:04,000
No.
"""
STYLED_SRT = """1
00:00:01,000 --> 00:00:03,000 X1:10 X2:20
{\\an8}- GUARD 2: <i>Who</i> (whispering
softly) <font color="#fff">goes</font>
-there, Zoé ?

2
00:00:05,000 --> 00:00:09,000
[DOOR SLAMS] ♪ ♪

3
00:01:01,000 --> 00:01:02,000
>> *sighs* ♪ 1984 ♪

4
00:01:02,000 --> 00:01:03,000
Jane Doe: No.

5
00:01:03,000 --> 00:01:04,000
Jane Doe: No.
"""
WEBVTT = """WEBVTT - Title
Kind: captions

STYLE
::cue { color: red }

first cue
00:01.000 --> 00:03.000 align:start position:0%
<v.loud Guard>Who&nbsp;<c.yellow>goes</c></v>
there, Zo&eacute;?

NOTE a comment
of two lines

b7-2
01:01.000 --> 01:02.000
1984

01:02.000 --> 01:03.000
No.

3
00:01:03.000 --> 00:01:04.000
No.

NOTE the end
"""
AUTOMATIC_CAPTIONS = """WEBVTT

00:00:01.000 --> 00:00:02.990 align:start position:0%
\x20
one<00:00:01.200><c> two</c><00:00:02.500><c> three</c>

00:00:02.990 --> 00:00:03.000 align:start position:0%
one two three
\x20

00:00:03.000 --> 00:00:04.990 align:start position:0%
one two three
three<00:00:04.000><c> four</c>

00:00:04.990 --> 00:00:05.000 align:start position:0%
three four
\x20

00:00:05.000 --> 00:00:06.000 align:start position:0%
three four
five
"""
TABLE_WORDS = [('"NA', 0.5, 0.25), ("null", 1, 0.5), ('None"', 61.5, 0.25), ("nan", 62, 0)]
TABLE = 'onset\tduration\tword\n0.5\t0.25\t"NA\n1\t0.5\tnull\n61.5\t0.25\tNone"\n62\tn/a\tnan\n'


@pytest.fixture
def read(tmp_path):
    def read_content(content, duration=100, offset=None):
        (path := tmp_path / "transcript").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_transcript(path, duration, offset)

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        SRT,
        STYLED_SRT,
        WEBVTT,
        "\ufeff" + SRT.replace("\n", "\r\n"),
        SRT.replace("\n", "\r\r\n"),
        SRT.replace("\n\n", "\n").replace(",000", ".0").replace("é", "e\u0301"),
        WEBVTT.replace("\n", " \r"),
        "\n\n".join([*SRT.split("\n\n")[::-1], SRT]),
        pysubs2.SSAFile.from_string(SRT).to_string("vtt"),
    ],
    ids=lambda _: "",
)
def test_subtitles_give_the_spoken_words(read, content):
    transcript = read(content)
    assert list(transcript.words) == SUBTITLE_WORDS
    assert transcript.notes[0] == INTERPOLATION_NOTE


def test_rolling_captions_keep_inline_times(read):
    transcript = read(AUTOMATIC_CAPTIONS)
    assert [word[:2] for word in transcript.words] == [
        *(("one", 1), ("two", 1.2), ("three", 2.5), ("three", 3), ("four", 4), ("five", 5))
    ]
    assert not transcript.is_interpolated


@pytest.mark.parametrize(
    "cues",
    [
        [(0, 2, "a b"), (2, 4, "a b\nc d"), (4, 6, "c d\ne f")],
        [(0, 4, "a b"), (2, 6, "c d"), (4, 6, "e f")],
        [(0, 2, "a b"), (2, 4, "a b c d"), (4, 6, "a b c d e f")],
        [(0, 1, "<u>a</u> b c"), (1, 3, "a <u>b c</u>"), (3, 4, "<u>d</u> e f"), (4, 6, "d e f")],
    ],
)
def test_repeated_or_overlapping_cues_give_each_word_once(read, cues):
    content = "".join(f"0:00:0{a},0 --> 0:00:0{b},0\n{text}\n\n" for a, b, text in cues)
    assert list(read(content).words) == [(text, index, 1) for index, text in enumerate("abcdef")]


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.replace("\t", ","),
        TABLE.replace('"', "\u201d"),
        TABLE.replace("\t", " "),
        "\ufeffWord onset times\r\n\r\n" + TABLE.replace("\t", ";").replace(".", ","),
        TABLE + "3\t1\tn/a\n4\t1\t<sil>\n5\t1\t\n1\t0.5\tnull\n",
        ',Text,Start (ms),End (ms)\n0,"""NA",500,750\n1,null,1000,1500\n3,nan,62000,62000\n'
        '2,"None""",61500,61750\n',
        'Begin,End,Label,Type\n0.5,0.75,"NA,words\n1,1.5,null,words\n1,1.2,N,phones\n'
        '1:01.5,0:01:01.75,None",words\n62,62,nan,words\n',
    ],
    ids=lambda _: "",
)
def test_table_gives_its_words(read, content):
    transcript = read(content)
    assert list(transcript.words) == TABLE_WORDS
    assert not transcript.is_interpolated


def test_phrases_are_spread_and_unaligned_words_keep_their_order(read):
    transcript = read("start,end,text\n1,3,in the\n,,1980s\n5,6,yes\n")
    assert transcript.words == (("in", 1, 1), ("the", 2, 1), ("1980s", 3, 0), ("yes", 5, 1))
    assert transcript.is_interpolated


def test_offset_selects_an_excerpt(read):
    transcript = read(SRT, 2, offset=-60.5)
    assert transcript.words == (("1984", 0.5, 1), ("No.", 1.5, 1))
    assert "5 of 7 words start outside" in transcript.notes[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SRT.encode("cp1252"), "not UTF-8"),
        (SRT.encode("utf-16"), "not UTF-8"),
        (SRT.replace("01:02,000\n", "01:00,000\n"), "Line 7 of the subtitles"),
        (SRT.replace("00:01:02,000 --> ", "00:01:02,000 "), "Line 11 of the subtitles"),
        (SRT[: SRT.index("04,000")], "Line 15 of the subtitles"),
        (SRT.replace("00:01:0", "01:01:0"), "span 1 to 3663 s, but the stimulus lasts 100 s"),
        ("1\n00:00:01,000 --> 00:00:03,000\n[music]\n", "no spoken words"),
        ("Once upon a time", "not SRT, WebVTT, or a table"),
        ("", "not SRT, WebVTT, or a table"),
        ("start\tend\ttext\n500\t9000\tHello\n", "append `_ms`"),
        ("onset,word\nsoon,a\n", "Line 2 of the transcript has 'soon' in the column 'onset'"),
        ("onset,word,duration\n1,a,,2\n", "Line 2 of the transcript has 4 cells; expected 3"),
        ('onset,word\n1,"a\nb"\n', "Line 3 of the transcript has 'b"),
        ("onset,offset,word\n2,1,a\n", "ends at 1 s, before its onset at 2 s"),
        ("onset_ms\tword\n1,250\ta\n", "without thousands separators"),
        ("onset,word\n,a\n,b\n1,c\n", "2 of the transcript's 3 words have no onset"),
    ],
    ids=lambda _: "",
)
def test_invalid_transcript_is_rejected(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_library_reads_the_transcript_of_a_stimulus_without_a_file(tmp_path):
    spec = FeatureSpec("transcript", ("layer",), modality="words")
    (path := tmp_path / "story.srt").write_text(SRT, "utf-8")
    with pytest.warns(UserWarning, match="spread evenly"):
        stimuli, _ = load_stimuli({"story": 100}, path, spec)
    assert list(stimuli["story"].get_words()) == SUBTITLE_WORDS
    with pytest.raises(InputError, match="`transcripts` lacks 'story'"):
        load_stimuli({"story": 100}, {"other": path}, spec)
