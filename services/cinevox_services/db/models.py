"""The ORM models. Timestamps are Unix times in seconds, from the database's clock."""

import secrets
from enum import StrEnum

from sqlalchemy import (
    JSON,
    BigInteger,
    Dialect,
    Double,
    ForeignKey,
    Index,
    MetaData,
    String,
    TypeDecorator,
    cast,
    func,
    select,
)
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import DeclarativeBase, Mapped, column_property, declared_attr, mapped_column

from cinevox_services.db.clock import CurrentTime
from cinevox_services.errors import RequestError
from cinevox_services.schemas.base import Json
from cinevox_services.schemas.enums import UPLOADED_PREFIX, JobKind, JobState, Queue


def generate_id(prefix: str, content_hash: str | None = None) -> str:
    """Generate a random id, or derive one from `content_hash`. Derived ids, and therefore their
    sort order, are the same on every server."""
    return f"{prefix}_{(content_hash or secrets.token_hex())[:20]}"


class _EnumString(TypeDecorator[str]):
    """A `StrEnum` stored as text. A value that only a newer version defines loads as a `str`."""

    impl = String
    cache_ok = True

    def __init__(self, enum_class: type[StrEnum]) -> None:
        super().__init__()
        self.enum_class = enum_class

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return self.enum_class(value) if value is not None and value in self.enum_class else value


def _define_cascading_key(name: str, target: str, *, index: bool = False) -> Mapped[str]:
    """Define a primary key column whose row is deleted with the row of `target`."""
    return mapped_column(
        name, ForeignKey(target, ondelete="CASCADE"), primary_key=True, index=index
    )


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map = {Json: JSON, list[str]: JSON, list[Json]: JSON, float: Double}  # noqa: RUF012


class Resource(Base):
    """A member of a REST collection."""

    __abstract__ = True

    id: Mapped[str] = mapped_column(primary_key=True)
    created_at: Mapped[float] = mapped_column(default=CurrentTime(), index=True)


class Blob(Base):
    """A stored object of the resource `owner`. Objects without a row are garbage-collected.

    `checksums` is the output of `compute_checksums`, or null if the object predates checksums.
    """

    __tablename__ = "blobs"

    key: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(index=True)
    size: Mapped[int] = mapped_column(BigInteger)
    checksums: Mapped[bytes | None]


class StoredResource(Resource):
    """A resource that can own objects. `size_bytes` is their total size."""

    __abstract__ = True

    @declared_attr
    def size_bytes(cls) -> Mapped[int]:
        total = cast(func.coalesce(func.sum(Blob.size), 0), BigInteger)
        query = select(total).where(Blob.owner == cls.id).correlate_except(Blob)
        return column_property(query.scalar_subquery(), expire_on_flush=False)


class NamedUpload:
    """An upload that users can rename. `name` never changes, since it can identify a stimulus and
    determine a media type or a hemisphere."""

    name: Mapped[str]
    custom_name: Mapped[str | None]

    @property
    def display_name(self) -> str:
        return self.custom_name or self.name


class ApiKey(Resource):
    __tablename__ = "api_keys"

    name: Mapped[str]
    role: Mapped[str]
    sha256: Mapped[str] = mapped_column(unique=True)
    cookie_sha256: Mapped[str] = mapped_column(unique=True)
    revoked_at: Mapped[float | None]


class SignInToken(Base):
    """The single-use token of a sign-in link."""

    __tablename__ = "sign_in_tokens"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    expires_at: Mapped[float]


class Video(NamedUpload, StoredResource):
    """A file or, if `object_key` is empty, a stimulus that has none. A stimulus's `sha256`
    hashes its fields, and its `shared_clips` have the fields of `SharedClip`.

    A file has the fields of `MediaInfo`. `has_sound` is also null if the upload predates it.
    """

    __tablename__ = "videos"

    sha256: Mapped[str] = mapped_column(unique=True)
    duration: Mapped[float]
    width: Mapped[int]
    height: Mapped[int]
    frame_rate: Mapped[float]
    object_key: Mapped[str] = mapped_column("object")
    shared_clips: Mapped[list[Json] | None] = mapped_column(JSON(none_as_null=True))

    kind: Mapped[str] = mapped_column(server_default="video")
    has_sound: Mapped[bool | None]

    @hybrid_property
    def has_file(self) -> bool:
        return self.object_key != ""

    def require_file(self, purpose: str, part: str) -> None:
        if not self.has_file:
            raise RequestError(
                f"{purpose} requires {part}, but {self.name} ({self.id}) is a stimulus with no "
                f"video. Upload the video, or use uploaded features ({UPLOADED_PREFIX}NAME)."
            )

    def require_frames(self, purpose: str) -> None:
        self.require_file(purpose, "frames")
        if self.kind == "sound":
            raise RequestError(
                f"{purpose} requires frames, but {self.name} ({self.id}) is a sound file. Use a "
                "feature space of sound or words, such as audio-spectrum."
            )

    def require_sound(self, purpose: str) -> None:
        """If `has_sound` is unknown, the job that reads the sound makes this check."""
        self.require_file(purpose, "sound")
        if self.has_sound is False:
            raise RequestError(
                f"{purpose} requires sound, but {self.name} ({self.id}) has no audio stream, or a "
                "silent one. Upload a file that has the soundtrack."
            )

    def require_duration(self, purpose: str) -> None:
        if self.kind == "image":
            raise RequestError(
                f"{purpose} requires a video or a sound file, but {self.name} ({self.id}) is a "
                "still image, which has no duration."
            )


def _define_video_name(video_id: Mapped[str]) -> Mapped[str]:
    """Define a read-only attribute with the name of the video in the column `video_id`."""
    name = func.coalesce(Video.custom_name, Video.name)
    query = select(name).where(Video.id == video_id).correlate_except(Video)
    return column_property(query.scalar_subquery(), expire_on_flush=False)


class VideoAlias(Base):
    """An additional file name under which `video` was uploaded."""

    __tablename__ = "video_aliases"

    name: Mapped[str] = mapped_column(primary_key=True)
    video_id: Mapped[str] = _define_cascading_key("video", "videos.id", index=True)


class VideoFingerprint(Base):
    """The output of `compute_fingerprint` in .npy format, from the first job that required it."""

    __tablename__ = "video_fingerprints"

    video_id: Mapped[str] = _define_cascading_key("video", "videos.id")
    content: Mapped[bytes]


class ParsedUpload(StoredResource):
    """A resource that stores the parsed content of an upload, not the file.

    `key` hashes the request's files and fields. If one request is parsed in several ways, for
    example after a parser fix, each later resource has that hash in `request_key`, and its `key`
    also hashes the parsed content.
    """

    __abstract__ = True

    key: Mapped[str] = mapped_column(unique=True)
    request_key: Mapped[str | None] = mapped_column(index=True)
    arrays: Mapped[Json]


class Recording(NamedUpload, ParsedUpload):
    """`sha256` hashes the main file. `reader_version` is the latest version of the parsers that
    was confirmed to produce this content.

    `sources` contains the hash of each uploaded file, and `given` the other form fields.
    `start_time` is the time of the first volume in seconds, on the time axis of `events`.
    """

    __tablename__ = "recordings"

    reader_version: Mapped[int] = mapped_column(server_default="1")
    sha256: Mapped[str] = mapped_column(index=True)
    variable: Mapped[str | None]
    mask_name: Mapped[str | None]
    subject: Mapped[str]
    tr: Mapped[float]
    skip: Mapped[int]
    start_time: Mapped[float]
    sources: Mapped[Json]
    given: Mapped[Json]
    volumes: Mapped[int]
    voxels: Mapped[int]
    events: Mapped[list[Json]]
    space: Mapped[Json]
    notes: Mapped[list[str]]

    @property
    def geometry(self) -> Json:
        """The space and the manifests that locate the voxels, as stored in a result's details."""
        manifests = {name: self.arrays.get(name) for name in ("positions", "parcels")}
        return {"space": self.space, **manifests}

    def get_run_fields(self, span: Json) -> Json:
        """Return the fields of a `Run` for `span`, whose `start` and `stop` are in seconds."""
        events = [{**event, "onset": event["onset"] - self.start_time} for event in self.events]
        timing = {"tr": self.tr, "volume_count": self.volumes, "events": events, "skip": self.skip}
        timing |= {"start": span["start"], "stop": span["stop"]}
        return {"name": self.id, "source": f"{self.sha256} {self.variable}", **timing}


class Atlas(NamedUpload, ParsedUpload):
    __tablename__ = "atlases"

    sha256: Mapped[str]
    regions: Mapped[list[str]]
    space: Mapped[Json]


class FeatureUpload(ParsedUpload):
    """One video's values of the feature space `uploaded:NAME`. `key` hashes the parsed content.

    At most one upload of a `name` for a `video` is current. `layout` has the fields of
    `FeatureLayout`, and `source_rate` is the file's rows per second, or null for annotations.
    """

    __tablename__ = "feature_uploads"

    name: Mapped[str] = mapped_column(index=True)
    video: Mapped[str] = mapped_column(index=True)
    video_name: Mapped[str] = _define_video_name(video)
    is_current: Mapped[bool]
    filename: Mapped[str]
    sha256: Mapped[str]
    source_rate: Mapped[float | None]
    layout: Mapped[Json]
    notes: Mapped[list[str]]

    @property
    def network(self) -> str:
        return UPLOADED_PREFIX + self.name


class Transcript(StoredResource):
    """A video's words, stored in `object_key` by `encode_words`. The id hashes the video and the
    words, and `sha256` the file. At most one transcript of a `video` is current."""

    __tablename__ = "transcripts"

    video: Mapped[str] = mapped_column(index=True)
    video_name: Mapped[str] = _define_video_name(video)
    is_current: Mapped[bool]
    filename: Mapped[str]
    sha256: Mapped[str]
    object_key: Mapped[str] = mapped_column("object")
    word_count: Mapped[int]
    is_interpolated: Mapped[bool]
    notes: Mapped[list[str]]


class Result(StoredResource):
    """The output of a job, or an imported network.

    `arrays` maps public array names to manifests. `details` is internal input for later jobs.
    `digest` is the SHA-256 of a network's weights. `name` is the user's. `title` and `naming` are
    derived by `cinevox_services.naming`; `naming` is null until then.
    """

    __tablename__ = "results"

    kind: Mapped[JobKind] = mapped_column(_EnumString(JobKind), index=True)
    title: Mapped[str]
    name: Mapped[str | None]
    naming: Mapped[Json | None] = mapped_column(JSON(none_as_null=True))
    digest: Mapped[str | None] = mapped_column(index=True)
    summary: Mapped[Json]
    arrays: Mapped[Json] = mapped_column(default=dict)
    regions: Mapped[list[Json]] = mapped_column(default=list)
    notes: Mapped[list[str]] = mapped_column(default=list)
    provenance: Mapped[Json] = mapped_column(default=dict)
    details: Mapped[Json] = mapped_column(default=dict)


class Job(Resource):
    """`key` is set only while the job is queued, running or succeeded, and is unique.

    `is_requested` is false for a job that exists only as a dependency. `attempt` is the fencing
    token, incremented by each claim. `cost` is the estimated duration in seconds, which weights
    progress. An urgent job is interactive, and preempts jobs that are not.
    `io_error_count` counts attempts that failed on I/O while the database and store were available.
    The job is scheduled in the turns of `api_key_id`. `claimed_at` is when the last attempt began.
    """

    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "state", "published_at"),
        Index("ix_jobs_schedule", "state", "urgent", "api_key_id", "created_at"),
        Index("ix_jobs_claims", "api_key_id", "claimed_at"),
    )

    kind: Mapped[JobKind] = mapped_column(_EnumString(JobKind))
    key: Mapped[str | None] = mapped_column(unique=True)
    label: Mapped[str]
    name: Mapped[str | None]
    parameters: Mapped[Json] = mapped_column(deferred=True)
    route: Mapped[str | None]
    request_body: Mapped[Json | None] = mapped_column(JSON(none_as_null=True), deferred=True)
    queue: Mapped[Queue] = mapped_column(_EnumString(Queue))
    is_urgent: Mapped[bool] = mapped_column("urgent")
    checkpoint: Mapped[Json] = mapped_column(default=dict, deferred=True)
    last_requested_at: Mapped[float] = mapped_column("wanted_at", default=CurrentTime())
    cost: Mapped[float]
    is_requested: Mapped[bool] = mapped_column("requested")
    state: Mapped[JobState] = mapped_column(_EnumString(JobState), default=JobState.QUEUED)
    progress: Mapped[float] = mapped_column(default=0.0)
    stage: Mapped[str | None]
    error: Mapped[str | None]
    result: Mapped[str | None] = mapped_column(ForeignKey("results.id"), index=True)
    attempt: Mapped[int] = mapped_column(default=0)
    crash_count: Mapped[int] = mapped_column("crashes", default=0)
    io_error_count: Mapped[int] = mapped_column("io_errors", server_default="0")
    not_before: Mapped[float] = mapped_column(default=0.0)
    api_key_id: Mapped[str] = mapped_column(server_default="")
    published_at: Mapped[float | None]
    claimed_at: Mapped[float | None]
    lease_until: Mapped[float | None]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]


class JobDependency(Base):
    """`job_id` cannot start until `dependency_id` has succeeded."""

    __tablename__ = "needs"

    job_id: Mapped[str] = _define_cascading_key("job", "jobs.id")
    dependency_id: Mapped[str] = _define_cascading_key("dependency", "jobs.id", index=True)


class Reference(Base):
    """`input_id` cannot be deleted while `dependent_id`, an active job or a resource, exists."""

    __tablename__ = "uses"

    dependent_id: Mapped[str] = mapped_column("dependant", primary_key=True)
    input_id: Mapped[str] = mapped_column("used", primary_key=True, index=True)


class Worker(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    queues: Mapped[list[str]]
    seen_at: Mapped[float]
    idle_since: Mapped[float | None]
    host: Mapped[str | None]
    device: Mapped[str | None]


class Identity(Base):
    """A single row. The object store contains the same id, which pairs it with this database."""

    __tablename__ = "identity"

    id: Mapped[str] = mapped_column(primary_key=True)
