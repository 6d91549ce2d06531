"""The part of each stimulus that a feature space reads: its frames, its sound or its words."""

from collections.abc import Sequence

from sqlalchemy import select

from cinevox_api.analyses.resolver import InputResolver
from cinevox_services.db.models import Transcript, Video
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import RequestError
from cinevox_services.schemas.analyses.network import NetworkResult


def resolve_media(
    inputs: InputResolver, network: str, videos: Sequence[Video]
) -> Sequence[str | None]:
    """Check that each of `videos` has what `network` reads. Return the ids of their current
    transcripts, or None for each if it reads no words."""
    modality = inputs.get_result(NetworkResult, network).summary.modality
    if modality == "words":
        return _get_transcript_ids(inputs, network, videos)
    require_part = Video.require_sound if modality == "sound" else Video.require_frames
    for video in videos:
        require_part(video, f"The network {network}")
    return [None] * len(videos)


def _get_transcript_ids(inputs: InputResolver, network: str, videos: Sequence[Video]) -> list[str]:
    query = select(Transcript.video, Transcript.id).where(
        Transcript.video.in_(select_strings(video.id for video in videos)), Transcript.is_current
    )
    ids = dict(inputs.session.execute(query).all())
    if missing := [f"{video.name} ({video.id})" for video in videos if video.id not in ids]:
        suffix = f" and {len(missing) - 5:,} more" * (len(missing) > 5)
        raise RequestError(
            f"The network {network} requires words, but there is no transcript of "
            f"{', '.join(missing[:5])}{suffix}. Send subtitles or a table of words to /transcripts."
        )
    return [ids[video.id] for video in videos]
