"""The fields of uploads, shared by the HTTP form, the client and study files.

The type parameters are each interface's representation of a file, a text, a video and an event
list: for example a multipart part and a video id in the gateway, and paths in a study file.
"""

from typing import Annotated

from pydantic import Field

from cinevox_services.schemas.base import Name, RepetitionTime, RequestModel, Seconds

# The media type of a form's file whose content is the id of a resumable upload.
UPLOAD_ID_MEDIA_TYPE = "application/vnd.cinevox.upload-id"

Onset = Annotated[float, Field(ge=-1e6, le=1e6)]
FeatureName = Annotated[
    str,
    Field(
        max_length=80,
        pattern=r"^[A-Za-z0-9_]([A-Za-z0-9_ .+-]*[A-Za-z0-9_])?$",
        description="The NAME of `uploaded:NAME`: ASCII letters, digits, spaces and `_.+-`.",
    ),
]


class SharedClipFields(RequestModel):
    """`duration` seconds of the clip `name` from its offset `start`, at `onset` of a stimulus."""

    name: Name
    onset: Seconds
    duration: float = Field(gt=0)
    start: Seconds = 0.0


class StimulusFields(RequestModel):
    duration: float = Field(ge=0.01, description="In seconds.")
    shared_clips: list[SharedClipFields] = Field(
        default=[],
        max_length=2000,
        description="Clips that recur, under the same name, in this or other stimuli. Folds and "
        "held-out checks keep each on one side.",
    )


class FeatureFields[FileT](RequestModel):
    file: FileT = Field(
        description="(rows, features) as .npy, .npz, HDF5, MAT, CSV or TSV; or a table of "
        "annotations with the columns `onset` and `duration`, in seconds."
    )
    rate: float | None = Field(
        default=None,
        ge=1e-5,
        le=1e5,
        description="Rows per second: row k covers k / rate to (k + 1) / rate seconds. "
        "Annotations need none.",
    )
    offset: float | None = Field(
        default=None,
        ge=-60,
        le=60,
        description="The center of row 0 in seconds: 0.5 / rate by default.",
    )
    variable: Name | None = Field(default=None, description="An array in a .npz, HDF5 or MAT file.")
    columns: list[str] | None = Field(
        default=None,
        description="The table's columns to use, or names for unnamed columns: repeated, with "
        "commas, or as a JSON list.",
    )
    categorical: list[str] | None = Field(
        default=None, description="Columns whose numbers are category codes. Text is categorical."
    )


class TranscriptFields[FileT](RequestModel):
    file: FileT = Field(
        description="SRT or WebVTT subtitles, or a table with the columns `onset`, `duration` and "
        "`word`, in seconds."
    )
    offset: Onset | None = Field(
        default=None,
        description="Seconds to add to every time. If set, the file may cover more than the video.",
    )


class EventFields[VideoT](RequestModel):
    """`duration` seconds of `video` from the offset `start`, presented at `onset` of the run.

    `duration` defaults to the remainder of the video. Serialize with `exclude_unset=True`: if
    `start` is omitted, the server determines whether events repeat a video or continue it.
    """

    video: VideoT
    onset: Onset = 0.0
    start: Seconds = 0.0
    duration: float | None = Field(default=None, gt=0)


class RecordingFields[FileT, TextT, VideoT, EventsT](RequestModel):
    """The field names are public, are stored in `Recording.given`, and are hashed into its id."""

    file: FileT
    subject: Name
    video: VideoT | None = None
    tr: RepetitionTime | None = None
    onset: Onset | None = Field(
        default=None, description="Seconds from the file's first volume to the video's first frame."
    )
    skip: int = Field(default=0, ge=0, description="Leading volumes to ignore. Times do not shift.")
    mask: FileT | None = None
    right: FileT | None = Field(default=None, description="With GIFTI: the right hemisphere.")
    variable: Name | None = Field(default=None, description="An array in a .npz, HDF5 or MAT file.")
    time_axis: int | None = Field(default=None, ge=0, le=1)
    sidecar: TextT | None = Field(
        default=None, description="BIDS JSON. Its RepetitionTime and StartTime are used."
    )
    events: EventsT | None = Field(
        default=None,
        description="Instead of `video`: a BIDS events.tsv, or a JSON list of "
        "{video, onset, start, duration}.",
    )
    confounds: TextT | None = Field(default=None, description="A table with one row per volume.")
    confound_columns: list[str] | None = Field(
        default=None,
        description="Names, which may have wildcards: repeated, with commas, or as a JSON list. "
        "By default the six motion parameters and the outlier volumes.",
    )
