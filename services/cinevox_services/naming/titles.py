"""Derivation of each result's title from its name, its parameters and its models.

Titles are stored, and these functions update them under the write lock. A title is a `stem`, plus a
`qualifier` if another result of the same kind has that stem.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from cinevox_services.db.database import Database
from cinevox_services.db.models import Job, NamedUpload, Reference, Resource, Result, Video
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import ConflictError
from cinevox_services.naming import labels
from cinevox_services.schemas.base import ModelReference, Naming, is_read_only
from cinevox_services.schemas.enums import JobKind

_MODEL_KINDS = (JobKind.MODEL, JobKind.CROSS_VALIDATION)
# There may be tens of thousands of these, so they are not compared with each other.
_INTERMEDIATE_KINDS = (JobKind.FEATURES, JobKind.BASIS, JobKind.GATES)
# The parameters that refer to a result's models, directly or through other results.
_SOURCE_KEYS = ("model", "evaluation", "results", "a", "b")


def assign_title(session: Session, result: Result) -> None:
    """Derive the title of `result`, which is new and flushed."""
    _update_titles(session, [result])


def name_job(session: Session, job: Job, name: str) -> None:
    """Give `name` to `job` and to its result, which may not exist yet."""
    job.name = name
    if job.result:
        rename_resource(session, session.get_one(Result, job.result), name)


def rename_resource(session: Session, resource: Resource, name: str | None) -> None:
    """Set the user's name of a result or an upload, and update the titles that contain it.
    None restores the default."""
    if isinstance(resource, NamedUpload):
        resource.custom_name = name
        _update_titles(session, _list_dependents(session, [resource.id]), keeps_fixed_titles=True)
        return
    assert isinstance(resource, Result), f"{resource.id} has no name."
    if is_read_only(resource.id, resource.details):
        raise ConflictError(f"{resource.id} is the name of a feature space, and cannot be changed.")
    resource.name = name
    for job in session.scalars(select(Job).filter_by(result=resource.id)):
        job.name = name
    _update_titles(session, [resource])


def backfill_naming(database: Database) -> None:
    """Derive the subject and the models of the results that earlier versions stored. Their titles
    stay fixed until they, or their models, are renamed."""
    excluded_kinds = (JobKind.NETWORK, *_INTERMEDIATE_KINDS)
    query = select(Result.id).where(Result.naming.is_(None), Result.kind.not_in(excluded_kinds))
    with database.begin_read() as session:
        result_ids = session.scalars(query).all()
    for start_index in range(0, len(result_ids), 100):
        ids = select_strings(result_ids[start_index : start_index + 100])
        with database.begin_write() as session:
            for result in session.scalars(select(Result).where(Result.id.in_(ids))).all():
                _load_naming(session, result)


def _update_titles(
    session: Session, results: Iterable[Result], keeps_fixed_titles: bool = False
) -> None:
    """Derive the titles of `results`, then those of the dependents of each result that changed."""
    pending = deque((result, keeps_fixed_titles) for result in results)
    while pending:
        result, keeps_fixed_title = pending.popleft()
        previous = Naming.parse_stored(result.naming) if result.naming else None
        naming = _derive_naming(session, result, previous)
        if keeps_fixed_title and (previous is None or previous.is_fixed):
            naming.stem, naming.is_fixed = result.title, True
        _store_naming(result, naming)
        siblings = []
        if result.kind not in _INTERMEDIATE_KINDS:
            for stem in dict.fromkeys([naming.stem, (previous or naming).stem]):
                siblings += _qualify_titles(session, result.kind, stem)
        if previous != Naming.parse_stored(result.naming or {}):
            dependents = _list_dependents(session, [result.id])
            pending.extend((dependent, keeps_fixed_title) for dependent in dependents)
        sibling_ids = [sibling.id for sibling in siblings if sibling is not result]
        pending.extend((dependent, True) for dependent in _list_dependents(session, sibling_ids))


def _qualify_titles(session: Session, kind: str, stem: str) -> list[Result]:
    """Make the titles that have `stem` distinct. Return the results whose qualifier changed."""
    session.flush()
    query = select(Result).where(Result.kind == kind, Result.naming["stem"].as_string() == stem)
    results = session.scalars(query.order_by(Result.created_at, Result.id)).all()
    qualifiers = labels.describe_differences(session, results) if results else []
    changed_results = []
    for result, qualifier in zip(results, qualifiers, strict=True):
        naming = _load_naming(session, result)
        if not naming.is_fixed and naming.qualifier != qualifier:
            naming.qualifier = qualifier
            _store_naming(result, naming)
            changed_results.append(result)
    return changed_results


def _list_dependents(session: Session, ids: Sequence[str]) -> Sequence[Result]:
    if not ids:
        return []
    is_input = Reference.input_id.in_(select_strings(ids))
    query = select(Result).where(Result.id.in_(select(Reference.dependent_id).where(is_input)))
    query = query.where(Result.kind.not_in((JobKind.BASIS, JobKind.GATES)))
    return session.scalars(query.order_by(Result.created_at)).all()


def _load_naming(session: Session, result: Result) -> Naming:
    """A result that has no `naming` yet gets one, with its title fixed."""
    if not result.naming:
        naming = _derive_naming(session, result, None)
        naming.stem, naming.is_fixed = result.title, True
        _store_naming(result, naming)
    return Naming.parse_stored(result.naming or {})


def _store_naming(result: Result, naming: Naming) -> None:
    suffix = f" ({naming.qualifier})" if naming.qualifier else ""
    result.title = naming.stem + suffix
    if result.kind in _MODEL_KINDS:
        label = naming.label if result.name else naming.label + suffix
        reference = ModelReference.from_attributes(result, label=label, subject=naming.subject)
        naming.models = [reference]
    result.naming = naming.model_dump()


def _derive_naming(session: Session, result: Result, previous: Naming | None) -> Naming:
    parameters, summary = labels.get_parameters(result), result.summary
    subjects = summary.get("subjects") if result.kind == JobKind.DECODING else None
    subject = summary.get("subject") or (subjects[0] if subjects and len(subjects) == 1 else None)
    task_title = previous.task_title if previous else result.title
    naming = Naming(task_title=task_title, stem="", subject=subject)
    if previous and result.kind not in _INTERMEDIATE_KINDS:
        naming.qualifier = previous.qualifier
    sources = {key: _list_models(session, parameters.get(key)) for key in _SOURCE_KEYS}
    if result.kind in _MODEL_KINDS:
        has_spaces = bool(labels.list_spaces(parameters))
        label = labels.format_model_label(session, parameters) if has_spaces else task_title
        naming.label = result.name.removesuffix(f", {subject}") if result.name else label
    elif result.kind == JobKind.COMPARISON and sources["a"] and sources["b"]:
        side_labels = _label_sides(session, sources["a"], sources["b"])
        naming.label = " against ".join(side_labels)
        naming.models = [
            _load_naming(session, model).models[0].model_copy(update={"side": side, "label": label})
            for side, label in zip("ab", side_labels, strict=True)
            for model in sources[side]
        ]
    else:
        models = list(dict.fromkeys(model for group in sources.values() for model in group))
        naming.label = _join_labels(session, models)
        naming.models = [_load_naming(session, model).models[0] for model in models]
        if previous is None and models:
            naming.prefix = _remove_networks(session, task_title, models[0])
    if previous:
        naming.prefix = previous.prefix
    naming.stem = result.name or _format_default_stem(session, result, naming)
    return naming


def _list_models(session: Session, ids: object) -> list[Result]:
    """Return the models and cross-validations behind the results that a parameter refers to."""
    models: list[Result] = []
    for id in ids if isinstance(ids, list) else [ids]:
        if isinstance(id, str) and (source := session.get(Result, id)):
            references = _load_naming(session, source).models
            models += filter(None, (session.get(Result, model.id) for model in references))
    return list(dict.fromkeys(models))


def _join_labels(session: Session, models: Iterable[Result]) -> str:
    return labels.join_names((_load_naming(session, model).label for model in models), "; ")


def _label_sides(session: Session, a: Sequence[Result], b: Sequence[Result]) -> list[str]:
    """Return distinct labels for the two sides of a comparison."""
    label_a, label_b = _join_labels(session, a), _join_labels(session, b)
    if label_a != label_b:
        return [label_a, label_b]
    pairs = ([first, second] for first, second in zip(a, b, strict=False) if first is not second)
    pair = next(pairs, None)
    differences = labels.describe_differences(session, pair) if pair else ["a", "b"]
    return [f"{label_a} ({difference})" for difference in differences]


def _remove_networks(session: Session, task_title: str, model: Result) -> str | None:
    """Return `task_title` without the networks of `model` at its end, or None if it has none."""
    spaces = labels.list_spaces(labels.get_parameters(model))
    suffix = ", " + " + ".join(labels.get_network_title(session, space) for space in spaces)
    return task_title.removesuffix(suffix) if task_title.endswith(suffix) else None


def _format_default_stem(session: Session, result: Result, naming: Naming) -> str:
    parameters, summary, label = labels.get_parameters(result), result.summary, naming.label
    subject = naming.subject or "the common space"
    video_id = parameters.get("video")
    video = session.get(Video, video_id) if isinstance(video_id, str) else None
    if result.kind == JobKind.FEATURES and video:
        return f"Features of {video.display_name}, {labels.format_space_label(session, parameters)}"
    if label in ("", naming.task_title):
        return naming.task_title
    match result.kind:
        case JobKind.MODEL:
            return f"Model of {subject}, {label}"
        case JobKind.CROSS_VALIDATION:
            return f"Cross-validation in {subject}, {label}"
        case JobKind.EVALUATION:
            return f"Accuracy in {subject}, {label}"
        case JobKind.MAPS:
            return f"Maps of {subject}, {label}"
        case JobKind.DECODING:
            return f"Decoding {', '.join(summary['subjects'])}, {label}"
        case JobKind.PREDICTION if video:
            return f"Prediction for {video.display_name}, {subject}, {label}"
        case JobKind.COMPARISON:
            return f"{label} in {naming.subject or f'{summary["subjects"]} subjects'}"
        case JobKind.GROUP:
            scope = f" across {len(summary['subjects'])} subjects"
            return f"{naming.task_title.partition(scope)[0]}{scope}, {label}"
    return f"{naming.prefix}, {label}" if naming.prefix else naming.task_title
