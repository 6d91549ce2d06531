"""A Cinevox server, from Python."""

import copy
import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, cast, overload
from urllib.parse import quote

from cinevox import stimuli
from cinevox.connection import Connection, Json
from cinevox.errors import JobFailed
from cinevox.progress import create_progress_bar
from cinevox.result import Result
from cinevox.uploading import DataFrame, File, Text, convert_numpy_to_json, upload_resource
from cinevox_services.schemas import analyses
from cinevox_services.schemas.analyses.alignment import AlignRequest
from cinevox_services.schemas.analyses.comparison import CompareRequest
from cinevox_services.schemas.analyses.cross_validation import CrossValidateRequest
from cinevox_services.schemas.analyses.decoding import DecodeRequest
from cinevox_services.schemas.analyses.design import DesignRequest
from cinevox_services.schemas.analyses.evaluation import EvaluateRequest
from cinevox_services.schemas.analyses.features import FeaturesRequest
from cinevox_services.schemas.analyses.group import GroupRequest
from cinevox_services.schemas.analyses.maps import MapsRequest
from cinevox_services.schemas.analyses.model import ModelRequest
from cinevox_services.schemas.analyses.network import TrainRequest
from cinevox_services.schemas.analyses.prediction import PredictRequest
from cinevox_services.schemas.analyses.tuning import TuningRequest
from cinevox_services.schemas.base import RequestModel
from cinevox_services.schemas.enums import ACTIVE_STATES, JobState

Video = str | os.PathLike[str]
"""A video's id, or the path of one to upload."""

_UPLOAD_COLLECTIONS = {
    "video": "videos",
    "stimulus": "stimuli",
    "recording": "recordings",
    "atlas": "atlases",
}


class _AnalysisMethod[**Fields](Protocol):
    @overload
    def __call__(self, *arguments: Fields.args, **fields: Fields.kwargs) -> Result: ...
    @overload
    def __call__(self, *, name: str | None, **fields: Any) -> Result: ...


def _create_analysis_method[**Fields](
    request_type: Callable[Fields, RequestModel],
) -> _AnalysisMethod[Fields]:
    """A method whose keywords are the fields of `request_type`, and `name`."""

    def run_analysis(self: Client, /, *arguments: Any, **fields: Any) -> Result:
        if arguments:
            raise TypeError(f"Fields must be keyword arguments; got positional {arguments}.")
        return self.run(route, **fields)

    route = next(
        spec.route for spec in analyses.ANALYSES.values() if spec.request_type is request_type
    )
    run_analysis.__doc__ = request_type.__doc__
    return cast("_AnalysisMethod[Fields]", run_analysis)


class Client:
    """`url` and `key` default to CINEVOX_URL and CINEVOX_API_KEY, then to a local server's.

    Uploads return ids, and send nothing that the server has already. Analyses wait for their
    job and return its result.
    """

    def __init__(self, url: str | None = None, key: str | None = None, *, progress: bool = True):
        self.connection = Connection(url, key)
        self.progress = progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def quiet(self) -> Self:
        """The same connection, without progress bars."""
        client = copy.copy(self)
        client.progress = False
        return client

    def upload_video(self, file: str | os.PathLike[str]) -> str:
        """`file` is a video, a sound file or a still image."""
        return upload_resource(self.connection, "/videos", {"file": file}, {}, {}, self.progress)

    def upload_videos(self, files: stimuli.StimulusSources) -> list[str]:
        """Upload many images or clips. A directory stands for the media files in it and in its
        subdirectories, sorted by path, with numbers in numeric order."""
        return stimuli.upload_videos(self.connection, files, self.progress)

    def create_stimulus(
        self, name: str, duration: float, shared_clips: Sequence[Mapping[str, Any]] = ()
    ) -> str:
        """Register a film that cannot be uploaded. Its id is accepted wherever a video's is.

        `duration` is in seconds. `shared_clips` have a `name`, an `onset`, a `duration` and
        optionally a `start`. Clips of equal name are kept on one side of every train-test split.
        """
        return str(
            self.post("/stimuli", name=name, duration=duration, shared_clips=shared_clips)["id"]
        )

    def upload_features(
        self,
        file: File | DataFrame,
        video: Video,
        name: str,
        rate: float | None = None,
        *,
        offset: float | None = None,
        variable: str | None = None,
        columns: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
    ) -> str:
        """Store the feature space `uploaded:NAME` for `video`, in place of any earlier values.

        `file` is a path, a data frame or an array (rows, features), with `rate` rows per second. A
        table with the columns `onset` and `duration` needs no `rate`.
        """
        fields = {
            "video": self._resolve_ids(video, "video"),
            "name": name,
            "rate": rate,
            "offset": offset,
            "variable": variable,
        }
        for key, names in (("columns", columns), ("categorical", categorical)):
            if names is not None:
                fields[key] = json.dumps([names] if isinstance(names, str) else [*map(str, names)])
        return upload_resource(
            self.connection, "/features/upload", {"file": file}, {}, fields, self.progress
        )

    def upload_transcript(
        self, file: str | os.PathLike[str] | DataFrame, video: Video, *, offset: float | None = None
    ) -> str:
        """Store the words of `video` for the `transcript:` spaces, in place of any earlier words.

        `file` is SRT or WebVTT, or a table with the columns `onset`, `duration` and `word`.
        `offset` seconds are added to every time; if it is set, `file` may cover more than `video`.
        """
        fields = {"video": self._resolve_ids(video, "video"), "offset": offset}
        return upload_resource(
            self.connection, "/transcripts", {"file": file}, {}, fields, self.progress
        )

    def upload_recording(
        self,
        file: File,
        subject: str,
        *,
        video: Video | None = None,
        onset: float | None = None,
        events: Text | None = None,
        tr: float | None = None,
        skip: int = 0,
        mask: File | None = None,
        right: File | None = None,
        sidecar: Text | None = None,
        variable: str | None = None,
        time_axis: int | None = None,
        confounds: Text | None = None,
        confound_columns: Sequence[str] | None = None,
    ) -> str:
        """`file` is a path, a nibabel image, or an array (volumes, voxels)."""
        if isinstance(events, list | tuple):
            events = self._resolve_ids(events)
        if isinstance(confound_columns, str):
            confound_columns = [confound_columns]
        fields = {
            "subject": subject,
            "video": self._resolve_ids(video, "video"),
            "onset": onset,
            "tr": tr,
            "skip": skip or None,
            "variable": variable,
            "time_axis": time_axis,
            "confound_columns": list(confound_columns) if confound_columns else None,
        }
        files = {"file": file, "mask": mask, "right": right}
        texts = {"events": events, "sidecar": sidecar, "confounds": confounds}
        return upload_resource(self.connection, "/recordings", files, texts, fields, self.progress)

    def upload_atlas(self, file: File, right: File | None = None, names: Text | None = None) -> str:
        """`names` is a list for the labels 1, 2, …, a dict by label, or a table's path."""
        files = {"file": file, "right": right}
        return upload_resource(
            self.connection, "/atlases", files, {"names": names}, {}, self.progress
        )

    def upload_network(
        self,
        file: str | os.PathLike[str],
        architecture: str = "process-memory",
        *,
        channels: str | None = None,
        mean: Sequence[float] | None = None,
    ) -> str:
        mean_json = None if mean is None else json.dumps(mean, default=convert_numpy_to_json)
        fields = {"architecture": architecture, "channels": channels, "mean": mean_json}
        return upload_resource(
            self.connection, "/networks", {"file": file}, {}, fields, self.progress
        )

    def import_model(self, file: str | os.PathLike[str]) -> Result:
        """Store the output of `Result.export` or of `EncodingModel.save` as a model."""
        route, files = "/models/import", {"file": file}
        return self.result(upload_resource(self.connection, route, files, {}, {}, self.progress))

    train = _create_analysis_method(TrainRequest)
    features = _create_analysis_method(FeaturesRequest)
    fit = _create_analysis_method(ModelRequest)
    predict = _create_analysis_method(PredictRequest)
    evaluate = _create_analysis_method(EvaluateRequest)
    cross_validate = _create_analysis_method(CrossValidateRequest)
    compare = _create_analysis_method(CompareRequest)
    group = _create_analysis_method(GroupRequest)
    maps = _create_analysis_method(MapsRequest)
    align = _create_analysis_method(AlignRequest)
    tuning = _create_analysis_method(TuningRequest)
    decode = _create_analysis_method(DecodeRequest)
    design = _create_analysis_method(DesignRequest)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """Return the method of a registered analysis that has no typed method above."""
            for spec in analyses.ANALYSES.values():
                if spec.name == name:
                    return partial(self.run, spec.route)
            raise AttributeError(f"'Client' object has no attribute {name!r}")

    def run(self, route: str, /, **fields: Any) -> Result:
        """Send an analysis, such as "/models", and wait for its result."""
        return self.wait(self.submit(route, **fields))

    def submit(self, route: str, /, **fields: Any) -> str:
        """Send an analysis, and return its job's id at once."""
        return str(self.post(route, **self._resolve_ids(fields))["id"])

    def wait(self, job: str) -> Result:
        """Wait for a job, through a restart of the server if need be."""
        status = self.connection.get_with_retry(f"/jobs/{job}")
        with create_progress_bar(
            status["label"], self.progress and status["state"] in ACTIVE_STATES
        ) as show_progress:
            while status["state"] in ACTIVE_STATES:
                status = self.connection.get_with_retry(f"/jobs/{job}?wait=1")
                show_progress(status["progress"])
        if status["state"] != JobState.SUCCEEDED:
            raise JobFailed(status["error"] or f"Job {job} was cancelled.")
        return Result(
            self.connection.get_with_retry(f"/results/{status['result']}"), self.connection
        )

    def cancel(self, job: str) -> None:
        self.post(f"/jobs/{job}/cancel")

    def result(self, id: str) -> Result:
        return Result(self.get(f"/results/{id}"), self.connection)

    def items(self, collection: str, **filters: str) -> list[Json]:
        """All of a collection, such as "videos", newest first."""
        return list(self.connection.iter_resources(f"/{collection}", **filters))

    def get(self, route: str) -> Json:
        return self.connection.get(route)

    def post(self, route: str, /, **body: Any) -> Json:
        content, headers = (
            json.dumps(body, default=convert_numpy_to_json),
            {"Content-Type": "application/json"},
        )
        return dict(self.connection.request("POST", route, content=content, headers=headers).json())

    def rename(self, resource: Result | str, name: str | None) -> Json:
        """Name a result, a video, a stimulus, a recording or an atlas, and return its JSON.
        `resource` is a result or an id. None restores the default name."""
        id = resource if isinstance(resource, str) else resource.id
        collection = _UPLOAD_COLLECTIONS.get(id.partition("_")[0], "results")
        route = f"/{collection}/{quote(id, safe='')}"
        return dict(self.connection.request("PATCH", route, json={"name": name}).json())

    def delete(self, route: str) -> None:
        self.connection.request("DELETE", route)

    def _resolve_ids(self, value: Any, field: str = "") -> Any:
        """Results become their ids, and so do the paths of videos, once uploaded."""
        if isinstance(value, Result):
            return value.id
        if field in ("stimuli", "sets") and value is not None:
            resolve = stimuli.resolve_stimuli if field == "stimuli" else stimuli.resolve_sets
            return resolve(self.connection, value, self.progress)
        if isinstance(value, Mapping):
            # The keys of a field's mapping are labels, and one may be "video".
            return {
                name: self._resolve_ids(item, "" if field else name) for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._resolve_ids(item) for item in value]
        if field == "video" and isinstance(value, str | os.PathLike):
            is_path = not isinstance(value, str) or Path(value).suffix or Path(value).is_file()
            return self.upload_video(value) if is_path else value
        return value
