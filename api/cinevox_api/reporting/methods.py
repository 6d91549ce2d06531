"""The methods text, written from the parameters and constants that results store."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from cinevox_api.analyses.handler import load_handlers
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.reporting.formatting import join_words, shorten_labels
from cinevox_services.db.models import Reference, Result
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import RequestError
from cinevox_services.schemas.base import StoredResult, get_models
from cinevox_services.schemas.enums import JobKind


@dataclass(frozen=True)
class Paragraph:
    heading: str
    text: str


def build_methods_paragraph(inputs: InputResolver, results: Sequence[Result]) -> str:
    """Describe `results` and their ancestors as text, with a blank line between paragraphs."""
    paragraphs = build_methods(inputs, add_ancestors(inputs.session, results))
    return "\n\n".join(f"{paragraph.heading}. {paragraph.text}" for paragraph in paragraphs)


def build_methods(inputs: InputResolver, results: Sequence[Result]) -> list[Paragraph]:
    """Describe `results`, which must include their ancestors.

    Each model has its own paragraph for each kind of result, so that no sentence reads as if it
    applied to another model. Models whose paragraphs are equal share one.
    """
    handlers, paragraphs = load_handlers(), []
    if unknown_kinds := {result.kind for result in results} - handlers.keys():
        raise RequestError(f"This gateway has no methods text for the kind {min(unknown_kinds)!r}.")
    labels = shorten_labels(m.label for result in results for m in get_models(result.naming))
    for kind, handler in handlers.items():
        series: dict[str, list[StoredResult]] = defaultdict(list)
        for result in (handler.result_type.from_row(row) for row in results if row.kind == kind):
            series[_get_series_name(result, labels)].append(result)
        names_by_text = defaultdict(list)
        for name, members in series.items():
            subjects = [member.subject for member in members]
            has_distinct_subjects = all(subjects) and len(set(subjects)) == len(subjects)
            keys = map(str, subjects) if has_distinct_subjects else _list_distinct_titles(members)
            sentences = {
                key: [*handler.describe_methods(inputs, member)]
                for key, member in zip(keys, members, strict=True)
            }
            if text := merge_sentences(sentences):
                names_by_text[text].append(name)
        heading = kind.replace("_", " ").capitalize()
        paragraphs += [
            Paragraph(f"{heading} ({'; '.join(names)})", text)
            for text, names in names_by_text.items()
        ]
    if software := " ".join(_describe_software(results)):
        paragraphs.append(Paragraph("Software", software))
    return paragraphs


def _list_distinct_titles(results: Sequence[StoredResult]) -> list[str]:
    """Results stored by 0.1.0 can have equal titles, which their ids then follow."""
    counts = Counter(result.title for result in results)
    return [f"“{r.title}”" + f", {r.id}" * (counts[r.title] > 1) for r in results]


def _get_series_name(result: StoredResult, short_labels: Mapping[str, str]) -> str:
    """The results of one model in several subjects have the same name."""
    labels = dict.fromkeys(short_labels[model.label] for model in result.models)
    has_series = labels and (result.subject or result.kind == JobKind.MODEL)
    return " against ".join(labels) if has_series else result.title


def merge_sentences(sentences_by_name: Mapping[str, Sequence[str]]) -> str:
    """Write each distinct sentence once, after the one that precedes it in its own list. A
    sentence that some lists lack ends with the names of those that have it."""
    order, names_by_sentence = list[str](), defaultdict(list)
    for name, sentences in sentences_by_name.items():
        index = 0
        for sentence in dict.fromkeys(sentences):
            if sentence not in order:
                # Alternatives to this sentence come first, in the order of the names.
                while index < len(order) and order[index] not in sentences:
                    index += 1
                order.insert(index, sentence)
            index = order.index(sentence) + 1
            names_by_sentence[sentence].append(name)
    return " ".join(
        sentence
        if len(names := names_by_sentence[sentence]) == len(sentences_by_name)
        else _qualify_sentences(sentence, f" (in {join_words(names)}).")
        for sentence in order
    )


def _qualify_sentences(text: str, suffix: str) -> str:
    """A handler may yield several sentences as one `text`, and each must name its subjects."""
    return " ".join(part + suffix for part in re.split(r"\. (?=[A-Z])", text.removesuffix(".")))


def _describe_software(results: Sequence[Result]) -> Iterator[str]:
    provenances = [result.provenance for result in results if "versions" in result.provenance]
    versions = {
        "Cinevox {cinevox} with PyTorch {torch}".format_map(p["versions"]) for p in provenances
    }
    precisions = {p["precision"].replace(", ", " and ") for p in provenances if p["precision"]}
    for prefix, values in (("The analysis used", versions), ("Extraction ran in", precisions)):
        if values:
            suffix = ", as each result's provenance records" * (len(values) > 1)
            yield f"{prefix} {', or '.join(sorted(values))}{suffix}."


def add_ancestors(session: Session, results: Sequence[Result]) -> list[Result]:
    """Return `results`, followed by their direct and indirect inputs."""
    by_id: dict[str, Result] = {}
    while results:
        by_id |= {result.id: result for result in results}
        ids = select_strings(result.id for result in results)
        input_ids = select(Reference.input_id).where(Reference.dependent_id.in_(ids))
        query = select(Result).where(Result.id.in_(input_ids)).order_by(Result.created_at)
        results = [result for result in session.scalars(query) if result.id not in by_id]
    return list(by_id.values())
