"""Sharing one decoding of a video between its `features` jobs and its fingerprint."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from sqlalchemy import select

from cinevox_science.errors import InputError
from cinevox_science.features import registry
from cinevox_science.features.extractor import Media
from cinevox_science.features.spec import FeatureSpec
from cinevox_science.formats.fingerprint import FRAME_REQUEST, compute_fingerprint
from cinevox_science.formats.frame_cache import FrameCache
from cinevox_science.formats.frame_format import FrameRequest
from cinevox_science.formats.video import DECODING_VERSION
from cinevox_services.db.models import Job, JobDependency, Reference, VideoFingerprint
from cinevox_services.schemas.analyses.features import FeaturesParameters
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.enums import ACTIVE_STATES, JobKind, JobState
from cinevox_services.storage.frame_cache import delete_unused_frames, get_frame_directory
from cinevox_workers.context import TaskContext
from cinevox_workers.repositories.features import build_extractor_options
from cinevox_workers.repositories.fingerprints import store_fingerprint

_log = logging.getLogger(__name__)


@contextmanager
def share_frames(
    context: TaskContext, parameters: FeaturesParameters, media: Media
) -> Iterator[Media]:
    """Yield `media` with a cache, which has the frames that earlier jobs decoded for this one and
    receives those of the video's queued jobs. On success, delete those that no job will read."""
    settings, version = context.backend.settings, parameters.features_version
    directory = get_frame_directory(settings)
    with suppress(OSError):
        directory.mkdir(mode=0o700, exist_ok=True)
    delete_unused_frames(context.backend)
    cache = FrameCache(directory, f"{parameters.video}.{version}", settings.max_local_copy_bytes)
    requests = _list_requests(context, parameters, [JobState.QUEUED])
    if version == DECODING_VERSION and _is_fingerprint_pending(context, parameters.video):
        requests.add(FRAME_REQUEST)
    yield replace(media, frame_cache=replace(cache, pending_requests=tuple(requests)))
    if FRAME_REQUEST in requests and cache.get_path(FRAME_REQUEST).exists():
        frames = replace(media, frame_cache=cache).sample_frames(
            FRAME_REQUEST.rate, FRAME_REQUEST.frame_format
        )
        # Damage after this job's last sample is reported by the job that needs the fingerprint.
        with suppress(InputError):
            store_fingerprint(
                context, parameters.video, compute_fingerprint(media.path, media.duration, frames)
            )
    cache.delete_entries(retained_requests=_list_requests(context, parameters, ACTIVE_STATES))


def _list_requests(
    context: TaskContext, parameters: FeaturesParameters, states: Sequence[JobState]
) -> set[FrameRequest]:
    """Return the frames that the video's other jobs in `states` read at the same version."""
    query = (
        select(Job.parameters)
        .join(Reference, Reference.dependent_id == Job.id)
        .where(Reference.input_id == parameters.video, Job.id != context.attempt.job_id)
        .where(Job.kind == JobKind.FEATURES, Job.state.in_(states))
    )
    with context.backend.database.begin_read() as session:
        stored_parameters = list(session.scalars(query))
    requests = set()
    for stored in stored_parameters:
        try:
            other = FeaturesParameters.parse_stored(stored)
            if other.features_version == parameters.features_version and not other.upload:
                requests.add(_get_frame_request(context, other))
        except Exception as error:
            # The other job reports it, if it persists.
            _log.info("Cannot share frames with a job of %s: %r", stored.get("network"), error)
    return {request for request in requests if request}


def _get_frame_request(context: TaskContext, parameters: FeaturesParameters) -> FrameRequest | None:
    spec = FeatureSpec.from_summary(
        dict(context.get_result(NetworkResult, parameters.network).summary)
    )
    if spec.modality != "picture":
        return None
    get_request = registry.load_feature_space(spec.architecture).get_frame_request
    return get_request(build_extractor_options(spec, parameters)) if get_request else None


def _is_fingerprint_pending(context: TaskContext, video_id: str) -> bool:
    """Whether the video has no fingerprint, and a job that compares videos awaits this one."""
    query = (
        select(Job.id)
        .join(JobDependency, JobDependency.job_id == Job.id)
        .where(JobDependency.dependency_id == context.attempt.job_id)
        .where(Job.state.in_(ACTIVE_STATES), Job.kind != JobKind.PREDICTION)
    )
    with context.backend.database.begin_read() as session:
        has_dependent = session.scalar(query.limit(1)) is not None
        return has_dependent and session.get(VideoFingerprint, video_id) is None
