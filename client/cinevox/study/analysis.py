"""Submit a study's analyses. The server deduplicates jobs, so a rerun computes only changes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy

from cinevox.client import Client
from cinevox.connection import Json, drop_none_values
from cinevox.datasets.dataset import Run
from cinevox.datasets.filters import Patterns, select_labels
from cinevox.datasets.layouts import read_dataset
from cinevox.datasets.transfer import upload_dataset
from cinevox.errors import Refused
from cinevox.result import Result
from cinevox.study.file import Study
from cinevox_science.geometry.space import has_same_grid
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import NetworkOptions

ResultName = tuple[str, ...]
"""A result's path in the study's output, such as (model, subject, "evaluation")."""
SubjectResults = Mapping[str, Result]

_GROUP_MAPS = ("level", "trw", "ple", "timescale")
# If the server rejects a request to these routes, the study records a note and continues.
_OPTIONAL_ROUTES = ("/maps", "/group")
_EXTRACTING_ROUTES = ("/models", "/evaluate", "/cross-validate")
_DIFFERENT_ATLASES_NOTE = (
    "The subjects' atlases differ, so results across subjects have no region table. Their maps are "
    "valid only if each voxel index is the same location in all subjects."
)
_UNEVALUATED_COMMON_MODEL_NOTE = (
    "With no test runs, each subject is cross-validated on its own recordings unless the model has "
    "`pool`. That accuracy is not the common model's, which tuning and experiments use."
)
_SUBSET_NOTE = "Only these subjects were analyzed, so there are no tests across subjects: {}."
_MAX_NAME_LENGTH = 200


class StudyRunner:
    """The constructor reads the data sets, so that input errors are raised before any upload.

    Only the `subjects` that match `subject_patterns` get results, which equal those of a full run:
    pools and alignments still have all subjects. A subset gets no tests across subjects.
    """

    def __init__(self, study: Study, subject_patterns: Patterns = None) -> None:
        self._study, self.dataset = study, study.read_dataset(subject_patterns)
        self._alignment_runs = [run for run in self.dataset.runs if not run.events]
        # A subject may have runs only for the alignment.
        modeled_runs = [run for run in self.dataset.runs if run.events] or self.dataset.runs
        all_subjects = list(dict.fromkeys(run.subject for run in modeled_runs))
        selected = select_labels(all_subjects, subject_patterns, "--subject", "sub-")
        self.subjects = [subject for subject in all_subjects if subject in selected]
        self.is_subset = self.subjects != [*all_subjects, *self.dataset.excluded_subjects]
        self._is_cross_validated = not self.dataset.has_test_runs
        if self._is_cross_validated and study.align is not None and not self._alignment_runs:
            raise Refused("[align] requires test runs, which it excludes. Mark them with `test`.")
        if len(all_subjects) < 2 and any(o.get("pool") is True for o in study.models.values()):
            raise Refused(f"`pool = true` requires several subjects; got {all_subjects}.")
        self.clip_datasets = {
            name: read_dataset("actions", section.clips)
            for name, section in study.networks.items()
            if section.clips
        }
        datasets = self.dataset, *self.clip_datasets.values()
        self.notes = [note for dataset in datasets for note in dataset.notes]
        if self.is_subset:
            self.notes.insert(0, _SUBSET_NOTE.format(", ".join(self.subjects)))
        has_common_model = any(not options.get("pool") for options in study.models.values())
        if self._is_cross_validated and study.align is not None and has_common_model:
            self.notes.insert(0, _UNEVALUATED_COMMON_MODEL_NOTE)
        self.results: dict[ResultName, Result] = {}

    def run_analyses(self, client: Client) -> None:
        """Upload the inputs, and fill `results` and `notes`."""
        self._client, self._ids, study = client, upload_dataset(client, self.dataset), self._study
        self._hints: Json = {}
        network_ids = {name: self._create_network(name) for name in study.networks}
        alignment_id = None if study.align is None else self._align_subjects(study.align)
        if not study.models:
            return
        models: dict[str, SubjectResults] = {}
        requests: dict[str, Json] = {}
        for name, options in study.models.items():
            requests[name] = resolve_network_names(options, network_ids) | {
                "alignment": alignment_id
            }
        self._hints = _build_hints(requests.values(), {*network_ids.values(), "vgg16-memory"})
        for name in study.models:
            models[name] = self._fit_models(name, requests[name], next(iter(models.values()), {}))
        evaluations = {name: self._evaluate_models(name, models[name]) for name in models}
        baseline, *other_names = evaluations
        for name in other_names:
            pair = evaluations[name], evaluations[baseline]
            self._compare_models(f"{name} against {baseline}", *pair)
        self._compare_with_control(requests[baseline], models[baseline], evaluations)
        for name in models:
            self._summarize_group(name, evaluations[name], "r")
            summary = evaluations[name][self.subjects[0]].summary
            for label in summary.get("features", ()):
                self._summarize_group(name, evaluations[name], "r2_split", label)
            if _has_maps(study.models[name]):
                self._compute_maps(name, evaluations[name])
            if study.tuning is not None:
                self._compute_tuning(name, requests[name], evaluations[name], study.tuning)
            if study.decode is not None:
                self._decode_responses(name, models[name], study.decode)
        for label, section in study.experiments.items():
            fields = section.upload_stimuli(client)
            for name in section.models or models:
                # A cross-validation keeps no model, so one is fitted on all runs.
                fitted = models[name]
                if self._is_cross_validated:
                    fitted = self._fit_models(name, requests[name], {}, uses_all_runs=True)
                self._run_experiment(name, label, fitted, fields)

    def _run_experiment(self, name: str, label: str, models: SubjectResults, fields: Json) -> None:
        requests: dict[ResultName, Json] = {
            (name, subject, JobKind.EXPERIMENT, label): fields
            | {"model": model, "subject": subject, **self._get_region_options(subject)}
            for subject, model in models.items()
        }
        self._run_jobs("/predict", requests)

    def _create_network(self, name: str) -> str:
        section, base_id = self._study.networks[name], None
        if section.weights:
            options = section.model_dump(include={"architecture", "channels", "mean"})
            base_id = self._client.upload_network(section.weights, **options)
            if not section.clips:
                self._client.rename(base_id, _format_name(name))
                return base_id
        clips = upload_dataset(self._client, self.clip_datasets[name]).clips
        options = section.model_dump(exclude={"weights", "channels", "mean", "clips"})
        request = drop_none_values(
            {**options, **clips, "base": base_id, "name": _format_name(name)}
        )
        return self._run_jobs("/networks/train", {(name, JobKind.NETWORK): request})[0].id

    def _align_subjects(self, options: Json) -> str:
        """Runs that show no stimulus define the space alone, and correspond by their order."""
        request, runs = {"atlas": self._ids.atlases or None, **options}, self._alignment_runs
        for key, is_test in (("subjects", False), ("test", True)):
            spans = {s: self._list_spans(s, is_test, runs) for s in self.dataset.subjects}
            request[key] = spans if any(spans.values()) else None
            if request[key] and (subject := next((s for s in spans if not spans[s]), None)):
                split = "test" if is_test else "training"
                raise Refused(
                    f"[align]: {subject!r} has no {split} run without `video`, as others have."
                )
        return self._run_jobs("/align", {(JobKind.ALIGNMENT,): request})[0].id

    def _fit_models(
        self, name: str, options: Json, baseline: SubjectResults, uses_all_runs: bool = False
    ) -> SubjectResults:
        """Return each subject's model, which is the same one if `options` has an alignment and
        no pool. A study with no test runs returns cross-validations instead.

        A fitted HRF peak is copied from `baseline`, because a late peak can mimic process memory.
        A cross-validation selects its own, since the baseline's depends on the test data.
        """
        requests, is_cross_validated = {}, self._is_cross_validated and not uses_all_runs
        is_common = options["alignment"] and not options.get("pool")
        for subject in self.subjects:
            requests[subject] = options | {"recordings": self._list_spans(subject, is_test=False)}
            requests[subject]["name"] = _format_name(name, subject)
            if isinstance(is_pooled := options.get("pool"), bool):
                others = [s for s in self.dataset.subjects if is_pooled and s != subject]
                spans = [span for other in others for span in self._list_spans(other, False)]
                requests[subject]["pool"] = spans or None
            if is_cross_validated:
                requests[subject] |= self._get_evaluation_options(subject, options)
                requests[subject] |= self._study.cross_validate
                continue
            summary = baseline[subject].summary if baseline else {}
            if is_common and len(summary.get("subjects", ())) == 1:
                continue  # One subject's peak does not apply to a model of all.
            if options.get("hemodynamics", "fitted") == summary.get("hemodynamics") == "fitted":
                requests[subject].setdefault("hrf_peak", summary["hrf_peak"])
        if is_cross_validated:
            kind = JobKind.CROSS_VALIDATION
            return self._run_per_subject("/cross-validate", name, kind, requests)
        if not is_common:
            return self._run_per_subject("/models", name, JobKind.MODEL, requests)
        spans = [span for s in self.dataset.subjects for span in self._list_spans(s, False)]
        request = requests[self.subjects[0]] | {"recordings": spans, "name": _format_name(name)}
        (common_model,) = self._run_jobs("/models", {(name, JobKind.MODEL): request})
        return dict.fromkeys(self.subjects, common_model)

    def _evaluate_models(self, name: str, models: SubjectResults) -> SubjectResults:
        if self._is_cross_validated:
            return models
        requests = {
            subject: {"model": model, "recordings": self._list_spans(subject, is_test=True)}
            | self._get_evaluation_options(subject, model.summary)
            for subject, model in models.items()
        }
        return self._run_per_subject("/evaluate", name, JobKind.EVALUATION, requests)

    def _get_evaluation_options(self, subject: str, model_fields: Json) -> Json:
        """`unique_variance` applies to the models whose `model_fields` have several `features`."""
        options = self._get_region_options(subject) | self._study.evaluate
        if len(model_fields.get("features") or ()) < 2:
            options.pop("unique_variance", None)
        return options

    def _compare_models(self, name: str, a: SubjectResults, b: SubjectResults) -> None:
        """Compare across subjects if their grids match. Compare per subject if they do not, or if
        the subjects' atlases differ, because a result's region table takes one atlas."""
        region_options = self._get_region_options(*self.subjects)
        if has_common_grid := not self.is_subset and _has_common_grid(a):
            request = {"a": [*a.values()], "b": [*b.values()], **region_options}
            self._run_jobs("/compare", {(name, JobKind.COMPARISON): request})
        if not (has_common_grid and region_options):
            requests = {
                subject: {"a": [a[subject]], "b": [b[subject]], **self._get_region_options(subject)}
                for subject in self.subjects
            }
            self._run_per_subject("/compare", name, JobKind.COMPARISON, requests)

    def _compare_with_control(
        self, options: Json, models: SubjectResults, evaluations: Mapping[str, SubjectResults]
    ) -> None:
        """Compare the recurrent models with the feedforward baseline refitted with `smoothing`,
        because they also lead where the HRF is slow. `options` and `models` are the baseline's."""
        baseline, *other_names = evaluations
        control_name = f"{baseline} smoothed"
        is_excluded = "smoothing" in options or options.get("per_layer")
        if is_excluded or not other_names or control_name in evaluations:
            return
        recurrent_names = [
            name
            for name, results in evaluations.items()
            if self._has_recurrent_network(results[self.subjects[0]])
        ]
        if recurrent_names and baseline not in recurrent_names:
            controls = self._fit_models(control_name, options | {"smoothing": True}, models)
            control_evaluations = self._evaluate_models(control_name, controls)
            for name in recurrent_names:
                pair = evaluations[name], control_evaluations
                self._compare_models(f"{name} against {control_name}", *pair)

    def _compute_maps(self, name: str, evaluations: SubjectResults) -> None:
        requests = {}
        for subject, evaluation in evaluations.items():
            request = {"evaluation": evaluation, **self._get_region_options(subject)}
            requests[subject] = request | self._study.maps
            if not self._has_recurrent_network(evaluation):
                requests[subject].pop("horizon", None)
        maps = self._run_per_subject("/maps", name, JobKind.MAPS, requests)
        for array_name in _GROUP_MAPS:
            self._summarize_group(name, maps, array_name)

    def _has_recurrent_network(self, evaluation: Result) -> bool:
        model_id = evaluation.summary.get("model", evaluation.id)
        parameters = self._client.result(model_id)["provenance"]["parameters"]
        spaces = (parameters.get("features") or {"": parameters}).values()
        networks = (self._client.result(space["network"]) for space in spaces)
        return any(
            network.summary["architecture"] in ("process-memory", "vgg16-memory")
            for network in networks
        )

    def _summarize_group(
        self, name: str, results: SubjectResults, array_name: str, feature: str | None = None
    ) -> None:
        results = {key: result for key, result in results.items() if array_name in result["arrays"]}
        if not self.is_subset and _has_common_grid(results):
            region_options = self._get_region_options(*results)
            if not region_options and _DIFFERENT_ATLASES_NOTE not in self.notes:
                self.notes.insert(0, _DIFFERENT_ATLASES_NOTE)
            request = {"results": [*results.values()], "array": array_name, **region_options}
            key = name, JobKind.GROUP, f"{array_name} of {feature}" if feature else array_name
            self._run_jobs("/group", {key: request | {"feature": feature}})

    def _compute_tuning(
        self, name: str, model_options: Json, evaluations: SubjectResults, options: Json
    ) -> None:
        """A cross-validation keeps no model, so one is fitted on all runs."""
        if self._is_cross_validated:
            models = self._fit_models(name, model_options, {}, uses_all_runs=True)
            sources: Json = {subject: {"model": model} for subject, model in models.items()}
        else:
            sources = {
                subject: {"model": evaluation.summary["model"], "evaluation": evaluation}
                for subject, evaluation in evaluations.items()
            }
        requests = {
            subject: options | source | {"subject": subject, **self._get_region_options(subject)}
            for subject, source in sources.items()
        }
        self._run_per_subject("/tuning", name, JobKind.TUNING, requests)

    def _decode_responses(self, name: str, models: SubjectResults, options: Json) -> None:
        requests = {
            subject: options
            | {"model": model, "recordings": self._list_spans(subject, True) or None}
            for subject, model in models.items()
        }
        self._run_per_subject("/decode", name, JobKind.DECODING, requests)

    def _list_spans(self, subject: str, is_test: bool, runs: Sequence[Run] = ()) -> list[Json]:
        """Spans are sorted by stimulus, so that the subjects' lists correspond. `runs` are by
        default those that show one."""
        runs = runs or [run for run in self.dataset.runs if run.events]

        def get_sort_key(run: Run) -> tuple[list[tuple[str, float]], list[str]]:
            """The ids distinguish videos that have the same file name in different directories."""
            stimuli = [(event.video.name, event.start or 0.0) for event in run.events]
            return stimuli, [self._ids.videos[event.video] for event in run.events]

        return [
            {"recording": self._ids.recordings[run], "start": run.start, "stop": run.stop}
            for run in sorted(runs, key=get_sort_key)
            if (run.subject, run.is_test) == (subject, is_test)
        ]

    def _get_region_options(self, *subjects: str) -> Json:
        """Return the `atlas` and `groups` fields, or no fields if the subjects' atlases differ."""
        atlas_id, *other_ids = {self._ids.atlases.get(subject) for subject in subjects}
        return {} if other_ids else {"atlas": atlas_id, "groups": self._study.atlas.groups}

    def _run_per_subject(self, route: str, name: str, kind: str, requests: Json) -> SubjectResults:
        names = {subject: (name, subject, kind) for subject in requests}
        self._run_jobs(route, {names[subject]: requests[subject] for subject in requests})
        return {subject: self.results[key] for subject, key in names.items() if key in self.results}

    def _run_jobs(self, route: str, requests: Mapping[ResultName, Json]) -> list[Result]:
        """Submit all jobs before waiting for any, so that several workers can run them."""
        job_ids, hints = {}, self._hints if route in _EXTRACTING_ROUTES else {}
        for name, request in requests.items():
            try:
                job_ids[name] = self._client.submit(route, **request, **hints)
            except Refused as error:
                if route not in _OPTIONAL_ROUTES:
                    raise Refused(f"{' / '.join(name)}: {error}", error.status) from error
                self.notes.append(f"Skipped {' / '.join(name)}. {error}")
        self.results |= {name: self._client.wait(job_id) for name, job_id in job_ids.items()}
        return [self.results[name] for name in job_ids]


def _format_name(*parts: str) -> str | None:
    """The server derives a model's label from a name of the form "LABEL, SUBJECT"."""
    return ", ".join(" ".join(part.split()) for part in parts)[:_MAX_NAME_LENGTH] or None


def _build_hints(requests: Iterable[Json], networks: Collection[str]) -> Json:
    """Announce the spaces of `networks`, so that a recurrent pass also yields VGG16's features."""
    spaces = [
        {key: value for key, value in space.items() if key in NetworkOptions.model_fields}
        for request in requests
        for space in request.get("features", {"": request}).values()
        if space["network"] in networks
    ]
    return {"upcoming_features": spaces} if spaces else {}


def _has_maps(options: Json) -> bool:
    """Whether a model's `options` name one network, with several layers in one fit."""
    space, *others = options.get("features", {"": options}).values()
    network = space if isinstance(space, str) else space["network"]
    has_one_layer = network == "audio-spectrum" or network.startswith("uploaded:")
    return not (others or options.get("per_layer") or has_one_layer)


def _has_common_grid(results: SubjectResults) -> bool:
    """Whether there are several subjects, and their voxels correspond."""
    spaces = [result["space"] for result in results.values()]
    return len(spaces) > 1 and all(has_same_grid(spaces[0], space) for space in spaces)


def resolve_network_names(options: Json, network_ids: Mapping[str, str]) -> Json:
    """Replace the study's network names with ids, in `network` and in each of `features`."""
    options = deepcopy(options)
    if name := options.get("network"):
        options["network"] = network_ids.get(name, name)
    for label, space in options.get("features", {}).items():
        space = {"network": space} if isinstance(space, str) else space
        options["features"][label] = resolve_network_names(space, network_ids)
    return options
