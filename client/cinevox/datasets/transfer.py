"""Upload a data set's files concurrently."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from cinevox.client import Client
from cinevox.connection import Json
from cinevox.datasets.dataset import Dataset, GeneratedFile, Run, Source, Stimulus
from cinevox.errors import Refused
from cinevox.progress import create_progress_bar

_MAX_CONCURRENCY = 4


@dataclass(frozen=True)
class DatasetIds:
    """`atlases` is keyed by subject. `clips` has a training request's `train` and `validation`."""

    videos: dict[Source, str]
    recordings: dict[Run, str]
    atlases: dict[str, str]
    clips: dict[str, list[Json]]


def upload_dataset(client: Client, dataset: Dataset) -> DatasetIds:
    """Stored videos and recordings are skipped, so a second call resumes an interrupted upload."""
    quiet_client = client.quiet()
    video_requests: dict[Source, Json] = {
        video: {"file": video} for video in dataset.videos if not isinstance(video, Stimulus)
    }
    video_ids: dict[Source, str] = {
        v: client.create_stimulus(**vars(v)) for v in dataset.videos if isinstance(v, Stimulus)
    }
    video_ids |= _upload_all(client, "videos", quiet_client.upload_video, video_requests)
    feature_requests = {
        f: {**f.fields, "file": f.file, "video": video_ids[f.video], "name": f.name}
        for f in dataset.features
    }
    _upload_all(client, "features", quiet_client.upload_features, feature_requests)
    transcript_requests = {t: vars(t) | {"video": video_ids[t.video]} for t in dataset.transcripts}
    _upload_all(client, "transcripts", quiet_client.upload_transcript, transcript_requests)
    run_requests = {
        run: {"file": run.file, "subject": run.subject, **run.fields}
        | {"events": run.serialize_events(video_ids.__getitem__) or None}
        for run in dataset.runs
    }
    recording_ids = _upload_all(client, "recordings", quiet_client.upload_recording, run_requests)
    atlas_requests = {subject: vars(atlas) for subject, atlas in dataset.atlases.items()}
    atlas_ids = _upload_all(client, "atlases", quiet_client.upload_atlas, atlas_requests)
    clips: dict[str, list[Json]] = {"train": [], "validation": []}
    for clip in dataset.clips:
        clips[clip.split].append({"video": video_ids[clip.video], "label": clip.label})
    return DatasetIds(video_ids, recording_ids, atlas_ids, clips)


def _upload_all[Key](
    client: Client, collection: str, upload: Callable[..., str], requests: Mapping[Key, Json]
) -> dict[Key, str]:
    """Call `upload` with each request's keywords, and return the ids under the same keys.

    A rejected file does not stop the other uploads: rejections are raised together at the end.
    """
    pool, label = (
        ThreadPoolExecutor(_MAX_CONCURRENCY),
        f"Uploading {collection} ({len(requests):,})",
    )
    futures = {pool.submit(_upload_file, upload, requests[key]): key for key in requests}
    errors = []
    try:
        with create_progress_bar(label, client.progress and bool(requests)) as report_progress:
            for completed_count, future in enumerate(as_completed(futures), 1):
                try:
                    future.result()
                except Refused as error:
                    file = requests[futures[future]]["file"]
                    errors.append(f"{file if isinstance(file, Path) else file.name}: {error}")
                report_progress(completed_count / len(requests))
    finally:
        pool.shutdown(cancel_futures=True)
    if errors:
        summary = f"{len(errors)} of {len(requests)} {collection} were rejected."
        raise Refused("\n".join([summary, *sorted(errors)[:10]]))
    return {key: future.result() for future, key in futures.items()}


def _upload_file(upload: Callable[..., str], request: Json) -> str:
    """Generated files are written to a temporary directory for the duration of the upload."""
    with TemporaryDirectory() as directory:
        paths: Json = {}
        for name, value in request.items():
            if isinstance(value, GeneratedFile):
                paths[name] = Path(directory, value.name)
                value.write(paths[name])
        return upload(**request | paths)
