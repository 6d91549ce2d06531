"""Looking up what a request refers to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

from sqlalchemy.orm import Session

from cinevox_science.analyses.validation import check_atlas_space
from cinevox_science.geometry.regions import resolve_groups
from cinevox_science.timing.recordings import RecordingInfo
from cinevox_science.timing.runs import Run, parse_shared_clips
from cinevox_services.db.absent_recordings import require_responses
from cinevox_services.db.database import get_or_raise, get_result_or_raise
from cinevox_services.db.models import Atlas, Recording, Video
from cinevox_services.db.queries import get_all_or_raise, get_shared_clips
from cinevox_services.errors import RequestError
from cinevox_services.schemas.base import Json, StoredResult
from cinevox_services.schemas.options import NetworkOptions, RegionOptions, Span
from cinevox_services.settings import Settings


@dataclass(frozen=True)
class InputResolver:
    session: Session
    settings: Settings
    upcoming_features: Sequence[NetworkOptions] = ()
    _results: dict[tuple[str, str], StoredResult] = field(default_factory=dict)

    def get_videos(self, ids: Iterable[str]) -> list[Video]:
        """Return the distinct videos in order of id. A still image is rejected."""
        if len(ids := sorted(set(ids))) > (limit := self.settings.max_request_videos):
            raise RequestError(f"The request names {len(ids):,} videos; the limit is {limit:,}.")
        videos = get_all_or_raise(self.session, Video, ids)
        for video in videos:
            video.require_duration("This analysis")
        return videos

    def get_result[T: StoredResult](self, result_type: type[T], id: str) -> T:
        if (key := (result_type.kind, id)) not in self._results:
            self._results[key] = result_type.from_row(get_result_or_raise(self.session, *key))
        return cast(T, self._results[key])

    def get_recordings(self, entries: Sequence[str | Span]) -> list[RecordingInfo]:
        spans = [Span(recording=entry) if isinstance(entry, str) else entry for entry in entries]
        require_responses(span.recording for span in spans)
        rows = get_all_or_raise(self.session, Recording, [span.recording for span in spans])
        clips = {"shared_clips": parse_shared_clips(get_shared_clips(self.session, rows))}
        return [
            RecordingInfo(
                Run.from_dict(row.get_run_fields(dict(span)) | clips), row.subject, row.space
            )
            for row, span in zip(rows, spans, strict=True)
        ]

    def resolve_groups(
        self, options: RegionOptions, spaces: Sequence[Json]
    ) -> dict[str, list[str]] | None:
        """Return each group's regions, after checking that the atlas suits `spaces`."""
        if options.atlas is None:
            return None
        atlas = get_or_raise(self.session, Atlas, options.atlas)
        check_atlas_space(atlas.space, spaces)
        return resolve_groups(atlas.regions, options.groups)


def list_spans(recordings: Iterable[RecordingInfo]) -> list[Span]:
    return [Span(recording=r.run.name, start=r.run.start, stop=r.run.stop) for r in recordings]


def estimate_voxel_cost(recordings: Sequence[RecordingInfo]) -> float:
    """Estimate the seconds that fitting or scoring `recordings` takes."""
    volume_count = sum(len(recording.run.volume_indices) for recording in recordings)
    return 0.3 + volume_count * float(recordings[0].space_description["voxels"]) / 4e6
