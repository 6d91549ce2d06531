"""Commands that upload, list, download and delete individual resources."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

from typer import Argument, BadParameter, Option, Typer

from cinevox.cli.output import (
    AsJson,
    open_client,
    print_json,
    print_resource,
    print_table,
    print_to_stderr,
)

app = Typer()
upload_app = Typer(
    help="Upload a video, stimulus, feature file, transcript, recording, atlas, network or model.",
    no_args_is_help=True,
)
app.add_typer(upload_app, name="upload")

Collection = Literal[
    "videos",
    "stimuli",
    "features",
    "transcripts",
    "recordings",
    "atlases",
    "networks",
    "models",
    "alignments",
    "results",
    "jobs",
]
_TABLE_COLUMNS: dict[Collection, tuple[str, ...]] = {
    "videos": ("name", "duration", "frame_rate"),
    "stimuli": ("name", "duration"),
    "features": ("network", "video_name", "rows", "column_count", "is_current"),
    "transcripts": ("video_name", "filename", "word_count", "is_current"),
    "recordings": ("subject", "name", "volumes", "voxels", "tr"),
    "atlases": ("name",),
    "networks": ("title", "architecture"),
    "models": ("title", "subject", "network", "median_cv_r"),
    "alignments": ("title", "isc_before", "isc_after"),
    "results": ("title", "subject"),
    "jobs": ("state", "progress", "label"),
}
_COLLECTIONS = {
    "video": "videos",
    "stimulus": "stimuli",
    "featureupload": "features/uploads",
    "transcript": "transcripts",
    "recording": "recordings",
    "atlas": "atlases",
    "job": "jobs",
}


@upload_app.command("video")
def upload_video(files: list[Path], as_json: AsJson = False) -> None:
    """Upload videos, sound files, still images or directories of them, and print their ids."""
    with open_client(as_json) as client:
        ids = client.upload_videos(files)
        if as_json:
            print_json([client.get(f"/videos/{id}") for id in ids])
        else:
            print(*ids, sep="\n")


@upload_app.command("stimulus")
def create_stimulus(
    name: str,
    duration: Annotated[float, Option(help="In seconds.")],
    shared_clip: Annotated[
        list[str] | None, Option(help="NAME:ONSET:DURATION[:START] of a clip that recurs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Register a film that cannot be uploaded. Its id is accepted wherever a video's is."""
    clips = [_parse_shared_clip(text) for text in shared_clip or ()]
    with open_client(as_json) as client:
        print_resource(
            client.get(f"/stimuli/{client.create_stimulus(name, duration, clips)}"), as_json
        )


def _parse_shared_clip(text: str) -> dict[str, str]:
    if len(parts := text.split(":")) not in (3, 4):
        raise BadParameter(
            f"got {text!r}; expected NAME:ONSET:DURATION[:START]", param_hint="--shared-clip"
        )
    return dict(zip(("name", "onset", "duration", "start"), parts, strict=False))


@upload_app.command("features")
def upload_features(
    file: Path,
    video: Annotated[str, Option(help="The id of a video or stimulus, or a video's path.")],
    name: Annotated[str, Option(help="The feature space becomes uploaded:NAME.")],
    rate: Annotated[float | None, Option(help="Rows per second. Annotations need none.")] = None,
    offset: Annotated[float | None, Option(help="The center of row 0, in seconds.")] = None,
    variable: Annotated[str | None, Option(help="The array's name in the file.")] = None,
    columns: Annotated[list[str] | None, Option(help="The columns to use, or their names.")] = None,
    categorical: Annotated[list[str] | None, Option(help="Columns of category codes.")] = None,
    as_json: AsJson = False,
) -> None:
    """Upload an array (rows, features), or a table of annotations with onset and duration."""
    columns, categorical = (
        names[0].split(",") if names and len(names) == 1 else names or None
        for names in (columns, categorical)
    )
    with open_client(as_json) as client:
        upload_id = client.upload_features(
            file,
            video,
            name,
            rate,
            offset=offset,
            variable=variable,
            columns=columns,
            categorical=categorical,
        )
        print_resource(client.get(f"/features/uploads/{upload_id}"), as_json)


@upload_app.command("transcript")
def upload_transcript(
    file: Path,
    video: Annotated[str, Option(help="The id of a video or stimulus, or a video's path.")],
    offset: Annotated[float | None, Option(help="Seconds to add to every time.")] = None,
    as_json: AsJson = False,
) -> None:
    """Upload SRT or WebVTT subtitles, or a table with onset, duration and word."""
    with open_client(as_json) as client:
        transcript_id = client.upload_transcript(file, video, offset=offset)
        print_resource(client.get(f"/transcripts/{transcript_id}"), as_json)


@upload_app.command("recording")
def upload_recording(
    file: Path,
    subject: Annotated[str, Option()],
    video: Annotated[str | None, Option(help="The video's id or path.")] = None,
    onset: Annotated[float | None, Option(help="The video's onset, in seconds.")] = None,
    events: Annotated[Path | None, Option(help="events.tsv or JSON, instead of --video.")] = None,
    tr: Annotated[float | None, Option(help="The repetition time, in seconds.")] = None,
    skip: Annotated[int, Option(help="The number of leading volumes to ignore.")] = 0,
    mask: Path | None = None,
    right: Annotated[Path | None, Option(help="The right hemisphere's GIFTI file.")] = None,
    sidecar: Annotated[Path | None, Option(help="The BIDS JSON sidecar.")] = None,
    variable: Annotated[str | None, Option(help="The array's name in the file.")] = None,
    time_axis: int | None = None,
    confounds: Path | None = None,
    confound_columns: Annotated[list[str] | None, Option(help="Names or wildcards.")] = None,
    as_json: AsJson = False,
) -> None:
    """Upload one run of one subject."""
    fields = {name: value for name, value in locals().items() if name != "as_json"}
    with open_client(as_json) as client:
        print_resource(client.get(f"/recordings/{client.upload_recording(**fields)}"), as_json)


@upload_app.command("atlas")
def upload_atlas(
    file: Path,
    right: Annotated[Path | None, Option(help="The right hemisphere's file.")] = None,
    names: Annotated[Path | None, Option(help="A table of labels and names.")] = None,
    as_json: AsJson = False,
) -> None:
    """Upload an atlas."""
    with open_client(as_json) as client:
        print_resource(client.get(f"/atlases/{client.upload_atlas(file, right, names)}"), as_json)


@upload_app.command("network")
def upload_network(
    file: Path,
    architecture: Literal["process-memory", "c3d"] = "process-memory",
    channels: Literal["RGB", "BGR"] | None = None,
    mean: tuple[float, float, float] | None = None,
    as_json: AsJson = False,
) -> None:
    """Import gate weights or a C3D checkpoint."""
    with open_client(as_json) as client:
        network_id = client.upload_network(file, architecture, channels=channels, mean=mean)
        print_resource(client.result(network_id), as_json)


@upload_app.command("model")
def import_model(file: Path, as_json: AsJson = False) -> None:
    """Import a model from `cinevox export` or from `EncodingModel.save`."""
    with open_client(as_json) as client:
        print_resource(client.import_model(file), as_json)


@app.command("export")
def export_model(
    model_id: str,
    output_path: Annotated[Path, Option("--output", "-o", help="A directory or a file.")] = Path(),
    description: Annotated[str | None, Option(help="Text for the model card.")] = None,
    as_json: AsJson = False,
) -> None:
    """Save a model as one .safetensors file, without its recordings."""
    with open_client(as_json) as client:
        path = client.result(quote(model_id, safe="")).export(output_path, description)
    print_json({"path": str(path)}) if as_json else print(path)


@app.command("list")
def list_resources(collection: Collection, as_json: AsJson = False) -> None:
    """List a collection, newest first."""
    with open_client(as_json) as client:
        resources = client.items("features/uploads" if collection == "features" else collection)
    columns = ("id", *_TABLE_COLUMNS[collection])
    records = [resource.get("summary", {}) | resource for resource in resources]
    if collection not in ("stimuli", "jobs"):
        columns += ("size",)
        records = [record | {"size": _format_size(record["size_bytes"])} for record in records]
    rows = ([record.get(column) for column in columns] for record in records)
    print_json(resources) if as_json else print_table(columns, rows)


@app.command("prune")
def prune_cache(
    dry_run: Annotated[bool, Option("--dry-run", help="List without deleting.")] = False,
    unused_days: Annotated[float, Option(help="Keep what was used more recently.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Delete cached features and other intermediate results that can be computed again."""
    with open_client(as_json) as client:
        report = client.post("/prune", dry_run=dry_run, unused_days=unused_days)
    if as_json:
        return print_json(report)
    if items := report["items"]:
        rows = ([item["id"], item["title"], _format_size(item["size_bytes"])] for item in items)
        print_table(("id", "title", "size"), rows)
    return print_to_stderr(
        *(f"Kept {item['id']}. {item['reason']}" for item in report["kept"]),
        f"{'Would free' if dry_run else 'Freed'} {_format_size(report['size_bytes'])}.",
    )


def _format_size(byte_count: int) -> str:
    from rich.filesize import decimal

    return decimal(byte_count)


@app.command("show")
def show_resource(id: str) -> None:
    """Print any resource as JSON."""
    with open_client() as client:
        print_json(client.get(_get_resource_route(id)))


@app.command("download")
def download_result(
    result_id: str,
    name: Annotated[str, Argument(help="An array, a figure, `regions` or `report`.")],
    output_path: Annotated[Path, Option("--output", "-o", help="A directory or a file.")] = Path(),
    format: Literal["native", "npy", "gifti", "csv", "png"] | None = None,
    hemisphere: Literal["left", "right"] | None = None,
    run: Annotated[int | None, Option(help="The index of one test run of a time series.")] = None,
    as_json: AsJson = False,
) -> None:
    """Save part of a result, by default in the recording's native format."""
    with open_client(as_json) as client:
        result = client.result(quote(result_id, safe=""))
        if name == "report":
            path = result.report(output_path)
        else:
            path = result.save(name, output_path, format, hemisphere, run)
    print_json({"path": str(path)}) if as_json else print(path)


@app.command("wait")
def wait_for_job(job_id: str, as_json: AsJson = False) -> None:
    """Wait for a job, and print its result's id."""
    with open_client(as_json) as client:
        print_resource(client.wait(quote(job_id, safe="")), as_json)


@app.command("cancel")
def cancel_job(job_id: str) -> None:
    """Cancel a job."""
    with open_client() as client:
        client.cancel(quote(job_id, safe=""))


@app.command("delete")
def delete_resource(id: str) -> None:
    """Delete any resource, unless another depends on it."""
    with open_client() as client:
        client.delete(_get_resource_route(id))


def _get_resource_route(id: str) -> str:
    return f"/{_COLLECTIONS.get(id.partition('_')[0], 'results')}/{quote(id, safe='')}"
