"""Commands that import data sets and run studies."""

import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from cinevox.cli import output
from cinevox.cli.output import AsJson, format_value, print_json, print_table, print_to_stderr

if TYPE_CHECKING:
    from cinevox.study.running import StudyOutput

app = Typer()

Patterns = list[str] | None
DemoDirectory = Annotated[Path, Option("--folder", help="The directory for the study and report.")]
OutputDirectory = Annotated[Path | None, Option("--output", help="Default: ./STUDY-results.")]

_SUMMARY_KEYS = (
    *("top1", "cnn_top1", "median_cv_r", "hrf_peak", "median_r", "significant", "voxels_mapped"),
    *("a_better", "b_better", "isc_before", "isc_after", "accuracy", "chance"),
)


@app.command("demo")
def run_demo(directory: DemoDirectory = Path("cinevox-demo")) -> None:
    """Analyze a small simulated study, and write a report."""
    from cinevox.demo import recovery, study
    from cinevox.study.running import run_study

    print_to_stderr("Cinevox demo. The videos are generated and the subject is simulated.")
    print_to_stderr("The first run downloads VGG16's weights (528 MB).")
    with output.exit_on_error():
        study_output = run_study(study.write_demo_study(directory / "simulated-study"), directory)
    print_table(recovery.COLUMNS, recovery.build_rows(study_output.results))
    print(recovery.LEGEND)
    _print_notes_and_paths(study_output)


@app.command("run")
def run_study_file(
    study: Annotated[Path, Argument(help="A TOML file.")],
    output_directory: OutputDirectory = None,
    subject: Annotated[Patterns, Option(help="Only these subjects: labels or patterns.")] = None,
    is_dry_run: Annotated[
        bool, Option("--dry-run", help="Check the study and its files; upload and start nothing.")
    ] = False,
    writes_bids: Annotated[
        bool, Option("--bids", help="Also write BIDS derivatives, to derivatives/cinevox.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a study, from upload to report.

    A second run recomputes only what changed. Without CINEVOX_URL, it starts an embedded server.
    """
    from cinevox.study.running import check_study_file, run_study

    with output.exit_on_error(as_json):
        if is_dry_run:
            manifest = check_study_file(study, subject, writes_bids)
            return print_json(manifest) if as_json else _print_checked_study(manifest)
        study_output = run_study(study, output_directory, not as_json, subject, writes_bids)
    if as_json:
        return print_json(study_output.to_json())
    rows = []
    for name, result in study_output.results.items():
        keys = [key for key in _SUMMARY_KEYS if key in output.get_summary(result)]
        summary = ", ".join(f"{key} {format_value(result.summary[key])}" for key in keys)
        rows.append((" / ".join(name), summary))
    print_table(("Result", "Summary"), rows)
    for name, result in study_output.results.items():
        if result.get("conclusion"):
            print(format_value(f"{' / '.join(name)}: {result['conclusion']['text']}"))
    _print_result_notes(study_output)
    return _print_notes_and_paths(study_output)


def _print_checked_study(manifest: dict[str, Any]) -> None:
    _print_manifest(manifest)
    counts = (f"{key} {len(manifest[key])}" for key in ("subjects", "runs", "models"))
    print(f"No errors ({', '.join(counts)}). Nothing was uploaded or started.")


def _print_result_notes(study_output: StudyOutput) -> None:
    """A note that several results share is printed once, after all their names."""
    names_by_note: dict[str, list[str]] = {}
    for name, result in study_output.results.items():
        for note in dict.fromkeys(result.notes):
            names_by_note.setdefault(note, []).append(" / ".join(name))
    print_to_stderr(*(f"Note on {'; '.join(names)}: {n}" for n, names in names_by_note.items()))


def _print_notes_and_paths(study_output: StudyOutput) -> None:
    print_to_stderr(*(f"Note: {note}" for note in study_output.notes))
    print(f"Report: {study_output.report_path}")
    if study_output.data_directory:
        # Under `make`, the `cinevox` executable is not on the PATH.
        command = [sys.executable, "-m", "cinevox", "serve", "--data", study_output.data_directory]
        print(f"To browse the results: {shlex.join(map(str, command))}")


@app.command("import")
def import_dataset(
    layout: Literal["bids", "purdue", "vim2", "actions"],
    directory: Path,
    is_dry_run: Annotated[bool, Option("--dry-run", help="List the files; upload none.")] = False,
    space: Annotated[str | None, Option(help="bids, purdue: the version of the runs.")] = None,
    subject: Annotated[Patterns, Option(help="bids, purdue, vim2: a label or pattern.")] = None,
    session: Annotated[Patterns, Option(help="bids: a session label or pattern.")] = None,
    task: Annotated[Patterns, Option(help="bids: a task label or pattern.")] = None,
    tr: Annotated[float | None, Option(help="bids: the TR of all runs, in seconds.")] = None,
    raw: Annotated[Path | None, Option(help="bids: the root of the events and stimuli.")] = None,
    confounds: Annotated[bool | None, Option(help="bids: regress them out (the default).")] = None,
    mask: Annotated[Path | None, Option(help="purdue: the mask for the mni runs.")] = None,
    onset: Annotated[float | None, Option(help="purdue: each movie's onset, in seconds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Upload a data set.

    After an interruption, run it again: no video or recording is uploaded twice.
    """
    options = locals()
    del options["is_dry_run"], options["as_json"]
    from cinevox.datasets.layouts import read_dataset
    from cinevox.datasets.transfer import upload_dataset

    with output.exit_on_error(as_json):
        dataset = read_dataset(**options)
    manifest = dataset.build_manifest()
    if not is_dry_run:
        with output.open_client(as_json) as client:
            ids = upload_dataset(client, dataset)
        for run, recording_id in zip(manifest["runs"], ids.recordings.values(), strict=True):
            run["id"] = recording_id
        manifest |= {"atlases": ids.atlases, **ids.clips}
    print_json(manifest) if as_json else _print_manifest(manifest)


def _print_manifest(manifest: dict[str, Any]) -> None:
    rows = []
    for run in manifest["runs"]:
        events = [f"{event['video']} at {event['onset']:g} s" for event in run["events"]]
        event_text = ", ".join(events[:3]) + f" and {len(events) - 3} more" * (len(events) > 3)
        inputs = [name for name in ("right", "mask", "sidecar", "confounds") if name in run]
        cells = event_text, ", ".join(inputs), "test" if run["test"] else "", run.get("id")
        rows.append((run["subject"], run["file"], *cells))
    if rows:
        print_table(("Subject", "Run", "Events", "Inputs", "Split", "Id"), rows)
    clip_counts = Counter((clip["label"], clip["split"]) for clip in manifest["clips"])
    if labels := dict.fromkeys(label for label, _ in clip_counts):
        print_table(
            ("Class", "Train", "Validation"),
            (
                (name, clip_counts[name, "train"], clip_counts[name, "validation"])
                for name in labels
            ),
        )
    for subject, atlas in manifest["atlases"].items():
        print_to_stderr(f"Atlas of {subject}: {atlas}")
    print_to_stderr(*(f"Note: {note}" for note in manifest["notes"]))
