"""Expansion of `{subject}` and `{run}` in a study's [[runs]].

Every value of a run is derived from its own labels. Nothing is paired by order.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from cinevox.connection import Json
from cinevox.errors import Refused

Labels = Mapping[str, str]
"""The label of `subject`, of `run`, or of both."""

_PLACEHOLDER = re.compile(r"\{(subject|run)(?::(0[1-9])?(d))?\}")
_TOKEN = re.compile(r"(\{(?:subject|run)(?::(?:0[1-9])?d)?\}|\*)")
_PATH_KEYS = ("file", "video", "mask", "right", "sidecar", "confounds", "names")
_LABEL_PATTERN = r"(?:[^\W_]|-)+"


def expand_runs(
    blocks: Sequence[Json], directory: Path
) -> tuple[list[tuple[int, Json]], list[str]]:
    """Return (block index, fields) for each run, and notes. Paths are relative to `directory`."""
    runs: list[tuple[int, Json]] = []
    notes: list[str] = []
    for index, block in enumerate(blocks):
        try:
            runs += [(index, run) for run in _expand_block(block, directory, notes)]
        except Refused as error:
            raise Refused(f"runs.{index + 1}: {error}") from None
    _check_distinct_files(runs, blocks)
    return runs, notes


def fill_template(template: str, labels: Labels, directory: Path) -> str:
    """Substitute `labels`, and resolve any `*` to the one file that matches."""
    path = _substitute_labels(template, labels)
    if "*" not in template:
        return path
    regex = _compile_template(template, labels)
    matches = [
        match for match in _list_candidates(template, directory, labels) if regex.match(match)
    ]
    if len(matches) > 1:
        raise Refused(f"{path} is ambiguous: it matches {', '.join(matches[:5])}.")
    # Without a match, the check of the files reports `path`, unless its subject is not selected.
    return matches[0] if matches else path


def has_placeholder(value: object, name: str | None = None) -> bool:
    return any(name in (None, match[1]) for match in _PLACEHOLDER.finditer(str(value)))


def _is_template(block: Json) -> bool:
    has_labels = "run" in block or isinstance(block.get("subject"), list)
    return has_labels or isinstance(block.get("file"), dict) or has_placeholder(block)


def _expand_block(block: Json, directory: Path, notes: list[str]) -> Iterator[Json]:
    if not _is_template(block):
        yield block
        return
    fields = dict(block)
    declared = {name: _parse_labels(name, fields.pop(name, None)) for name in ("subject", "run")}
    tables = {key: _parse_table(key, value) for key, value in fields.items() if type(value) is dict}
    if not declared["run"] and "file" in tables:
        declared["run"] = [*map(str, fields["file"])]
    for key in _PATH_KEYS:
        if isinstance(fields.get(key), list):
            raise Refused(
                f"`{key}` is a list. Use {{run}} in one path, or a table by run such as "
                '{1 = "a", 2 = "b"}, so that the pairing does not depend on order.'
            )
    found = _discover_labels(fields.get("file"), declared, directory, notes)
    subjects = declared["subject"] or _sort_labels({labels.get("subject") for labels in found})
    found_runs = {
        _normalize_run(labels["run"]): labels["run"] for labels in found if "run" in labels
    }
    table_runs = {run: run for table in tables.values() for run in table} if found_runs else {}
    runs = declared["run"] or _sort_labels({*(table_runs | found_runs).values()})
    if not subjects:
        raise Refused("`subject` is required, unless `file` contains {subject}.")
    if not runs and (tables or has_placeholder(fields, "run") or type(fields.get("test")) is list):
        raise Refused("`run` is required, unless `file` contains {run}.")
    source = fields.get("file"), fields.get("variable")
    for name, count in (("subject", len(subjects)), ("run", len(runs))):
        if count > 1 and not has_placeholder(source, name) and not (name == "run" and tables):
            raise Refused(f"There are {count} values of `{name}`, but `file` lacks {{{name}}}.")
    if isinstance(test_runs := fields.get("test"), list):
        tables["test"] = _build_test_table(test_runs, runs)
    spellings = {
        (m.get("subject"), _normalize_run(m["run"])): m["run"] for m in found if "run" in m
    }
    for subject, run in product(subjects, runs or [""]):
        key = _normalize_run(run)
        # One subject's file may spell run 1 as 01.
        spelling = spellings.get((subject, key)) or spellings.get((None, key)) or run
        if missing_keys := [name for name, table in tables.items() if key not in table]:
            raise Refused(f"The table `{missing_keys[0]}` has no entry for run {run}.")
        values = fields | {name: table[key] for name, table in tables.items()}
        labels = {"subject": subject, "run": spelling}
        yield {"subject": subject} | _fill_fields(values, labels, directory)


def _fill_fields(fields: Json, labels: Labels, directory: Path) -> Json:
    filled = dict(fields)
    for key, value in fields.items():
        if key in _PATH_KEYS and isinstance(value, str):
            filled[key] = fill_template(value, labels, directory)
        elif key == "variable" and isinstance(value, str):
            filled[key] = _substitute_labels(value, labels)
        elif key == "events" and isinstance(value, list):
            filled[key] = [_fill_fields(event, labels, directory) for event in value]
    return filled


def _parse_labels(name: str, value: Any) -> list[str]:
    values = [] if value is None else value if isinstance(value, list) else [value]
    if value == [] or not all(type(v) in (str, int) and not has_placeholder(v) for v in values):
        raise Refused(f"`{name}` is {value!r}; expected a label or a list of labels.")
    labels = [str(label) for label in values]
    keys = [_normalize_run(label) if name == "run" else label for label in labels]
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise Refused(f"`{name}` lists {duplicates[0]} more than once.")
    return labels


def _parse_table(key: str, table: Json) -> Json:
    entries = {_normalize_run(run): value for run, value in table.items()}
    if len(entries) < len(table):
        raise Refused(f"The table `{key}` has several entries for one run: {', '.join(table)}.")
    return entries


def _build_test_table(test_runs: Sequence[Any], runs: Sequence[str]) -> Json:
    test_keys, keys = {_normalize_run(str(run)) for run in test_runs}, [*map(_normalize_run, runs)]
    if unknown_keys := test_keys.difference(keys):
        raise Refused(f"`test` lists run {min(unknown_keys)}; the runs are {', '.join(runs)}.")
    return {key: key in test_keys for key in keys}


def _discover_labels(
    template: Any, declared: Mapping[str, list[str]], directory: Path, notes: list[str]
) -> list[dict[str, str]]:
    """Return the labels in the paths that match `template`, if any label is not `declared`."""
    if not isinstance(template, str):
        return []
    if not any(has_placeholder(template, name) and not declared[name] for name in declared):
        return []
    # A declared subject is matched literally, so that its label may have any character.
    has_subjects = has_placeholder(template, "subject")
    known = [{"subject": subject} for subject in declared["subject"] if has_subjects] or [{}]
    paths: dict[tuple[str | None, str], tuple[str, dict[str, str]]] = {}
    for labels in known:
        greedy, lazy = (_compile_template(template, labels, is_lazy) for is_lazy in (False, True))
        for path in _list_candidates(template, directory, labels):
            if not (first := greedy.match(path)) or not (second := lazy.match(path)):
                notes.append(
                    f"{path} was skipped: it does not match {template} with labels of letters, "
                    "digits and hyphens. List other labels in `subject` or `run`."
                )
                continue
            if first.groupdict() != second.groupdict():
                raise Refused(
                    f"{path} is ambiguous: it matches {template} with {first.groupdict()} and "
                    f"with {second.groupdict()}. List `subject` and `run`."
                )
            found = labels | first.groupdict()
            key = found.get("subject"), _normalize_run(found.get("run", ""))
            if (other := paths.setdefault(key, (path, found)))[1] != found:
                raise Refused(f"{other[0]} and {path} are ambiguous: both are run {key[1]}.")
    if not paths:
        raise Refused(f"No file matches {directory / template}.")
    return [labels for _, labels in paths.values()]


def _list_candidates(template: str, directory: Path, labels: Labels) -> list[str]:
    """List the files that match `template` if each unknown label is a wildcard."""
    pattern = ""
    for token in _split_template(template):
        match = _PLACEHOLDER.fullmatch(token)
        if token == "*" or (match and match[1] not in labels):
            pattern += "*"
        else:
            pattern += glob.escape(_substitute_labels(token, labels))
    # Unlike `Path.glob`, this takes absolute patterns and skips hidden files.
    return sorted(glob.glob(pattern, root_dir=directory))  # noqa: PTH207


def _compile_template(template: str, labels: Labels, is_lazy: bool = False) -> re.Pattern[str]:
    """Each unknown label is a named group. A `*` never extends a label, as from 1 to 10."""
    tokens, pattern = _split_template(template), ""
    for index, token in enumerate(tokens):
        if not (match := _PLACEHOLDER.fullmatch(token)):
            pattern += "[^/]*" + "?" * (not is_lazy) if token == "*" else re.escape(token)
            continue
        name, before, after = match[1], r"[^\W_]", r"[^\W_]"
        if name in labels:
            text = _substitute_labels(token, labels)
            body = re.escape(text)
            before, after = (r"\d" if c.isdigit() else r"[^\W\d_]" for c in (text[:1], text[-1:]))
        elif f"(?P<{name}>" in pattern:
            body = rf"0*(?P={name})" if match[3] else f"(?P={name})"
        else:
            body = rf"(?P<{name}>{r'\d+' if match[3] else _LABEL_PATTERN}{'?' * is_lazy})"
        pattern += f"(?<!{before})" * (tokens[index - 1 : index] == ["*"]) + body
        pattern += f"(?!{after})" * (tokens[index + 1 : index + 2] == ["*"])
    return re.compile(pattern + r"\Z")


def _split_template(template: str) -> list[str]:
    """Split into literal text, placeholders and wildcards."""
    return [token for token in _TOKEN.split(str(Path(template).expanduser())) if token]


def _substitute_labels(template: str, labels: Labels) -> str:
    def format_label(match: re.Match[str]) -> str:
        if (label := labels.get(match[1])) is None:
            raise Refused(f"{template} has {match[0]}, but there is no `{match[1]}` here.")
        if match[3] and not label.isdecimal():
            raise Refused(f"{match[0]} in {template} requires a number; got {label!r}.")
        return format(int(label), f"{match[2] or ''}d") if match[3] else label

    return _PLACEHOLDER.sub(format_label, template)


def _normalize_run(label: str) -> str:
    return str(int(label)) if label.isdecimal() else label


def _sort_labels(labels: set[Any]) -> list[str]:
    """Sort with numbers in numeric order, and without None."""

    def get_sort_key(label: str) -> tuple[list[Any], str]:
        parts = re.split(r"(\d+)", label)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], label

    return sorted(filter(None, labels), key=get_sort_key)


def _check_distinct_files(runs: Sequence[tuple[int, Json]], blocks: Sequence[Json]) -> None:
    """A template must not select a span of a file that is also another run."""
    first_indices: dict[str, int] = {}
    for index, run in runs:
        source = os.path.normpath(str(run.get("file")))
        key = repr((source, run.get("variable"), run.get("start", 0), run.get("stop")))
        if key in first_indices and any(
            _is_template(blocks[i]) for i in (first_indices[key], index)
        ):
            raise Refused(
                f"{source} is selected twice, by runs.{first_indices[key] + 1} and by "
                f"runs.{index + 1}. List each block's `run`."
            )
        first_indices[key] = index
