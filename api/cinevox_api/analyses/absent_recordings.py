"""The timing of a stored result's training recordings, which may be absent after an import."""

from collections.abc import Sequence

from cinevox_api.analyses.resolver import InputResolver
from cinevox_science.timing.recordings import RecordingInfo
from cinevox_science.timing.runs import Run, parse_shared_clips
from cinevox_services.db.absent_recordings import load_absent_recordings
from cinevox_services.schemas.options import Span


def get_training_timing(inputs: InputResolver, spans: Sequence[Span]) -> list[RecordingInfo]:
    """As `inputs.get_recordings`, for checks that read no responses. `spans` are stored ones."""
    if (absent := load_absent_recordings(inputs.session, spans)) is None:
        return inputs.get_recordings(spans)
    clips = parse_shared_clips({id: video.shared_clips for id, video in absent.videos.items()})
    return [
        RecordingInfo(Run.from_dict(r.run | {"shared_clips": clips}), r.subject, r.space)
        for r in absent.recordings
    ]
