"""Matching recordings with features by video, so that one video under two names is one video."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cinevox_science.analyses.alignment import Alignment
from cinevox_science.arrays import Array
from cinevox_science.errors import InputError
from cinevox_science.features.feature_set import FeatureSet
from cinevox_science.timing.recordings import Recording, RecordingInfo, list_videos
from cinevox_science.timing.replays import DURATION_TOLERANCE

type Spaces = Mapping[str, FeatureSet]


@dataclass(frozen=True)
class VideoIndex:
    """The keys of the videos of a model's fit and alignment, by content hash and by name."""

    keys_by_digest: dict[str, str] = field(default_factory=dict)
    keys_by_name: dict[str, str] = field(default_factory=dict)

    def copy(self) -> "VideoIndex":
        return VideoIndex(dict(self.keys_by_digest), dict(self.keys_by_name))

    def add_videos(
        self,
        spaces: Spaces,
        names: Iterable[str],
        recordings: Sequence[RecordingInfo] = (),
        is_training: bool = False,
    ) -> dict[str, str]:
        """Return the key of each name. Known content or a known name keeps its key."""
        keys = {}
        digest_tables = [_get_file_digests(space) for space in spaces.values()]
        digest_tables += [r.video_digests for r in recordings if isinstance(r, Recording)]
        for name in names:
            digests = list({table[name] for table in digest_tables if name in table})
            if len(digests) > 1:
                raise InputError(
                    f"Different video files are named {name!r}. Give `extract_features` a mapping "
                    "with distinct names, and use those names with `durations`."
                )
            # Folds follow the keys' order, which for files is that of the server's video ids.
            key = f"{digests[0][:8]} ({name})" if digests and is_training else name
            if all(name in space.digests for space in spaces.values()):
                digests.append(" ".join(space.digests[name] for space in spaces.values()))
            known_keys = (self.keys_by_digest[d] for d in digests if d in self.keys_by_digest)
            keys[name] = self.keys_by_name[name] = next(
                known_keys, self.keys_by_name.get(name, key)
            )
            self.keys_by_digest.update(dict.fromkeys(digests, keys[name]))
        return keys

    def rename_events[T: RecordingInfo](
        self, spaces: Spaces, recordings: Sequence[T], is_training: bool = False
    ) -> list[T]:
        """Add the videos of `recordings`, and replace their names by keys."""
        keys, renamed = (
            self.add_videos(spaces, list_videos(recordings), recordings, is_training),
            [],
        )
        for recording in recordings:
            run = recording.run
            events = tuple(replace(event, video=keys[event.video]) for event in run.events)
            tables = (run.fingerprints, *(space.fingerprints for space in spaces.values()))
            names = {event.video for event in run.events}
            fingerprints = {keys[n]: table[n] for table in tables for n in names if n in table}
            clips = {keys[n]: run.shared_clips[n] for n in names if n in run.shared_clips}
            run = replace(run, events=events, fingerprints=fingerprints, shared_clips=clips)
            renamed.append(replace(recording, run=run))
        return renamed

    def find_fingerprints(self, spaces: Spaces) -> dict[str, Array]:
        """Return the fingerprints that `spaces` have of the indexed files, by key."""
        return {
            self.keys_by_digest[space.digests[name]]: fingerprint
            for space in spaces.values()
            for name, fingerprint in space.fingerprints.items()
            if space.digests[name] in self.keys_by_digest
        }


def _get_file_digests(space: FeatureSet) -> Mapping[str, str]:
    """Omit the hashes of arrays, and of the words of a stimulus that has no file."""
    media = space.source.media if space.source else {}
    return {name: space.digests[name] for name in media if media[name].path != Path(os.devnull)}


def check_video(spaces: Spaces, name: str, duration: float | None = None) -> None:
    """Require that every space has the video, with rows that span `duration` seconds."""
    for label, space in spaces.items():
        prefix = f"`features[{label!r}]`" if label else "`features`"
        if name not in space.values:
            raise InputError(
                f"{prefix} lacks the video {name!r}; it has {list(space.values)[:10]}."
            )
        duration, row_count = duration or space.durations[name], space.count_rows(name)
        if abs(row_count / space.rate - duration) > max(1, 1 / space.rate) + DURATION_TOLERANCE:
            raise InputError(
                f"{prefix} has {row_count} rows of {name!r} at rate={space.rate:g}, which span "
                f"{row_count / space.rate:g} s, but the video lasts {duration:g} s."
            )


def bind_videos(
    index: VideoIndex,
    spaces: Spaces,
    recordings: Sequence[Recording],
    alignment: Alignment | None,
    is_training: bool = False,
) -> tuple[Spaces, list[Recording], Alignment | None]:
    """Restrict `spaces` to the videos of `recordings`, and replace video names by keys."""
    for recording in recordings:
        for name, duration in recording.video_durations.items():
            check_video(spaces, name, duration)
    renamed = index.rename_events(spaces, recordings, is_training)
    keys = {name: index.keys_by_name[name] for name in list_videos(recordings)}
    if renamed and not is_training:
        # A model that was saved without fingerprints finds them in the test's features.
        run = renamed[0].run
        fingerprints = {**index.find_fingerprints(spaces), **run.fingerprints}
        renamed[0] = replace(renamed[0], run=replace(run, fingerprints=fingerprints))
    if alignment:
        alignment = replace(alignment, training=index.rename_events(spaces, alignment.training))
    return {label: rename_videos(s, keys) for label, s in spaces.items()}, renamed, alignment


def rename_videos(space: FeatureSet, keys: Mapping[str, str]) -> FeatureSet:
    renamed = copy.copy(space)
    renamed.values = {key: space.values[name] for name, key in keys.items()}
    return renamed
