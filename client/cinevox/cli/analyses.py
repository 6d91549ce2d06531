"""A command for each analysis, whose options are the fields of its request."""

import inspect
import json
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from cinevox.cli.output import AsJson, format_value, open_client, print_json, print_resource
from cinevox_services.schemas.analyses import ANALYSES
from cinevox_services.schemas.base import AnalysisSpec

app = typer.Typer()

_EPILOG = (
    "Lists are separated by commas. A span is ID:START:STOP, in seconds. Any value may be JSON, or "
    "@FILE for the JSON in a file. A video may be a path, and `stimuli` and `sets` directories."
)
_Wait = Annotated[bool, typer.Option(help="Without waiting, the job's id is printed.")]


@app.command("rename")
def rename_resource(
    id: str,
    name: Annotated[str | None, typer.Argument(help="Omit it to restore the default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Name a result, a video, a stimulus, a recording or an atlas."""
    with open_client(as_json) as client:
        resource = client.rename(id, name)
    print_json(resource) if as_json else print(
        format_value(resource.get("title", resource["name"]))
    )


def _add_command(spec: AnalysisSpec) -> None:
    def run_analysis(wait: bool, as_json: bool, **options: Any) -> None:
        fields = {
            name: _parse_option(value, name) for name, value in options.items() if value is not None
        }
        with open_client(as_json) as client:
            job = client.submit(spec.route, **fields)
            print_resource(client.wait(job) if wait else client.get(f"/jobs/{job}"), as_json)

    fields = sorted(spec.body_type.model_fields.items(), key=lambda item: not item[1].is_required())
    options: list[tuple[str, Any, Any]] = [
        (n, _build_option_type(f), inspect.Parameter.empty if f.is_required() else None)
        for n, f in fields
    ]
    options += [("wait", _Wait, True), ("as_json", AsJson, False)]
    run_analysis.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(
                n, inspect.Parameter.KEYWORD_ONLY, annotation=annotation_type, default=default
            )
            for n, annotation_type, default in options
        ]
    )
    run_analysis.__annotations__ = {n: annotation_type for n, annotation_type, _ in options}
    app.command(spec.name.replace("_", "-"), help=spec.request_type.__doc__, epilog=_EPILOG)(
        run_analysis
    )


def _build_option_type(field: FieldInfo) -> Any:
    types = _collect_types(field.annotation)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    default = "" if field.is_required() or field.default is None else f" Default: {field.default}."
    metavar = "|".join(choices) or next(
        (
            text
            for annotation_type, text in ((dict, "JSON"), (list, "LIST"), (int, "N"), (float, "X"))
            if annotation_type in types
        ),
        "TEXT",
    )
    help = ((field.description or "") + default).strip()
    if bool in types:
        return Annotated[bool | None, typer.Option(help=help, show_default=False)]
    annotation_type: Any = list[str] if list in types else str
    return Annotated[
        annotation_type | None, typer.Option(help=help, metavar=metavar, show_default=False)
    ]


def _collect_types(annotation: Any) -> set[Any]:
    """The types that a field may have, without looking inside lists and dicts."""
    origin = get_origin(annotation)
    if origin in (None, list, dict, Literal):
        return {origin or annotation}
    return {
        annotation_type
        for part in get_args(annotation)[: 1 if origin is Annotated else None]
        for annotation_type in _collect_types(part)
    }


def _parse_option(option: Any, name: str) -> Any:
    if not isinstance(option, list):
        return (
            _parse_json_or_text(option, name)
            if isinstance(option, str) and name not in ("video", "name")
            else option
        )
    entries = []
    for value in (_parse_json_or_text(text, name) for text in option):
        if isinstance(value, str):
            parts = [part.strip() for part in value.split(",")]
            value = (
                [_parse_span(part) for part in parts] if name in ("recordings", "pool") else parts
            )
        elif isinstance(value, dict) and name in value:
            value = value[name]  # As `cinevox import actions --json` prints it.
        entries += value if isinstance(value, list) else [value]
    return entries


def _parse_json_or_text(text: str, name: str) -> Any:
    try:
        text = Path(text[1:]).read_text("utf-8-sig").strip() if text.startswith("@") else text
        return json.loads(text) if text.startswith(("[", "{")) else text
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint=f"--{name}") from error


def _parse_span(text: str) -> Any:
    recording, _, times = text.partition(":")
    start, _, stop = times.partition(":")
    return {"recording": recording, "start": start or 0, "stop": stop or None} if times else text


for _spec in ANALYSES.values():
    _add_command(_spec)
