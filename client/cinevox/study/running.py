"""Run a study file, and write its report and maps."""

import hashlib
import json
import os
import re
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten

from cinevox.client import Client
from cinevox.connection import Json
from cinevox.datasets.filters import Patterns
from cinevox.installation import require_server
from cinevox.local import LocalServer
from cinevox.result import Result
from cinevox.study import derivatives
from cinevox.study.analysis import ResultName, StudyRunner
from cinevox.study.file import read_study
from cinevox.study.output_files import write_result_files

# The limits of `GET /results/{id}/report`.
_MAX_REPORT_RESULT_COUNT, _MAX_DESCRIPTION_LENGTH = 1000, 2000
_UNREAD_FILES_NOTE = (
    "The files exist, but their content was not checked: cinevox-client lacks the readers."
)


@dataclass(frozen=True)
class StudyOutput:
    """`data_directory` is the embedded server's, or None if the study ran at CINEVOX_URL."""

    results: dict[ResultName, Result]
    notes: list[str]
    report_path: Path
    data_directory: Path | None

    def to_json(self) -> Json:
        results = {"/".join(name): result for name, result in self.results.items()}
        return {"report": str(self.report_path), "notes": self.notes, "results": results}


def run_study(
    path: Path,
    output_directory: Path | None,
    show_progress: bool = True,
    subject_patterns: Patterns = None,
    writes_bids: bool = False,
) -> StudyOutput:
    """Run at CINEVOX_URL, or else on an embedded server with its data under `output_directory`.

    Existing BIDS derivatives are updated even without `writes_bids`, so that none is stale.
    """
    runner = StudyRunner(study := read_study(path), subject_patterns)
    output_directory = (output_directory or Path(f"{path.stem}-results")).resolve()
    writes_bids |= (output_directory / derivatives.ROOT_SUBPATH).is_dir()
    writer = derivatives.DerivativeWriter(runner.dataset) if writes_bids else None
    data_directory = None if os.environ.get("CINEVOX_URL") else output_directory / "server"
    suffix = _format_subject_suffix(runner.subjects) if runner.is_subset else ""
    with (
        LocalServer(data_directory) if data_directory else nullcontext() as server,
        (server.create_client if server else Client)(progress=show_progress) as client,
    ):
        runner.run_analyses(client)
        results = runner.results
        write_result_files(results, output_directory, runner.subjects, runner.is_subset, writer)
        first_result, *other_results = _select_reported_results(results, runner.notes)
        if writer:
            writer.write_description(output_directory, study.title, first_result)
        report_path = output_directory / f"report{suffix}.html"
        output = StudyOutput(results, runner.notes, report_path, data_directory)
        json_path = output_directory / f"results{suffix}.json"
        json_path.write_text(json.dumps(output.to_json(), indent=1), "utf-8")
        description = _build_description(study.description, runner.notes, json_path.name)
        first_result.report(report_path, other_results, study.title, description)
    return output


def _select_reported_results(results: dict[ResultName, Result], notes: list[str]) -> list[Result]:
    """Beyond a report's limit, keep the results across subjects, and prepend a note to `notes`."""
    if len(results) <= _MAX_REPORT_RESULT_COUNT:
        return [*results.values()]
    selected = [result for result in results.values() if not result["subject"]]
    selected = (selected or [*results.values()])[:_MAX_REPORT_RESULT_COUNT]
    notes.insert(
        0,
        f"The report has only {len(selected):,} of the study's {len(results):,} results. "
        "`--subject` writes the report of single subjects.",
    )
    return selected


def _build_description(text: str | None, notes: list[str], json_name: str) -> str | None:
    """Join `text` and the whole `notes` that fit in a report's description, and count the rest."""
    parts = [shorten(text, _MAX_DESCRIPTION_LENGTH * 3 // 4)] if text else []
    for index, note in enumerate(notes):
        remainder = f"{len(notes) - index:,} more notes are in {json_name}."
        if len(" ".join([*parts, note, remainder])) > _MAX_DESCRIPTION_LENGTH:
            return " ".join([*parts, remainder])
        parts.append(note)
    return " ".join(parts) or None


def check_study_file(path: Path, subject_patterns: Patterns, writes_bids: bool) -> Json:
    """Check a study without a server, and return the manifest of its data with its `models`."""
    runner = StudyRunner(study := read_study(path), subject_patterns)
    if writes_bids:
        derivatives.DerivativeWriter(runner.dataset)
    if not os.environ.get("CINEVOX_URL"):
        require_server()
    notes = [_UNREAD_FILES_NOTE]
    if find_spec("cinevox_api"):
        from cinevox.study.checks import check_study

        notes = check_study(study, runner.dataset, [*runner.clip_datasets.values()])
    fields = {"subjects": runner.subjects, "models": [*study.models], "notes": runner.notes + notes}
    return runner.dataset.build_manifest() | fields


def _format_subject_suffix(subjects: list[str]) -> str:
    labels = [re.sub(r"[^\w-]+", "-", subject)[:50] for subject in subjects]
    if len(labels) <= 3 and labels == subjects:
        return "_" + "_".join(labels)
    digest = hashlib.sha256(json.dumps(subjects).encode()).hexdigest()[:8]
    return f"_{len(subjects)}-subjects-{digest}"
