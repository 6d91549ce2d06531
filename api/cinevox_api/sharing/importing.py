"""Storing a model file as a model, its bases and its alignment, in one transaction."""

import hashlib
import io
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from pydantic import ValidationError
from sqlalchemy import select

from cinevox_api.analyses.resolver import list_spans
from cinevox_api.sharing.spaces import resolve_space
from cinevox_api.uploads import sandbox
from cinevox_api.uploads.files import SavedUpload, insert_resource, stage_objects
from cinevox_science.sharing import records
from cinevox_science.sharing.model_file import read_model_file
from cinevox_science.sharing.tensor_file import Tensor, iter_tensor_blocks, load_tensor
from cinevox_science.timing.recordings import RecordingInfo, list_training_rows, list_videos
from cinevox_services.backend import Backend
from cinevox_services.db import absent_recordings as absent
from cinevox_services.db.models import Result, Video, generate_id
from cinevox_services.db.sql import select_strings
from cinevox_services.errors import RequestError
from cinevox_services.naming import assign_title
from cinevox_services.schemas.analyses import alignment as alignment_schemas
from cinevox_services.schemas.analyses import model as model_schemas
from cinevox_services.schemas.analyses.basis import BasisDetails, BasisParameters, BasisSummary
from cinevox_services.schemas.base import Json, Schema
from cinevox_services.schemas.enums import JobKind
from cinevox_services.schemas.options import ExtractionOptions
from cinevox_services.storage.arrays import StagedObjects

_IMPORT_NOTE = (
    "This model was imported without its training recordings. Evaluation on its training video is "
    "still rejected."
)
_UPLOAD_NOTE = (
    "The model reads {} from this server's uploads, whose columns must have the meaning and the "
    "units that they had in training."
)

type _StagedRow = tuple[Result, StagedObjects, Sequence[str]]


def import_model_file(backend: Backend, file: SavedUpload) -> tuple[Result, bool]:
    """Return (model, is_new). Ids derive from the file's hash."""
    query = select(Result).filter_by(id=generate_id(JobKind.MODEL, file.sha256))
    with backend.database.begin_read() as session:
        if model := session.scalar(query):
            return model, False
    record = sandbox.run_in_sandbox(read_model_file, file.path)
    if (voxel_count := record.geometry.space["voxels"]) > (limit := backend.settings.max_voxels):
        raise RequestError(f"The model has {voxel_count:,} voxels; the limit is {limit:,}.")
    with ExitStack() as stack:
        try:
            rows = _Importer(backend, record, file.sha256, stack).stage_rows()
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"]))
            raise RequestError(f"The model's `{location}` is invalid: {first['msg']}.") from error
        with backend.database.begin_write() as session:
            if model := session.scalar(query):
                return model, False
            for row, staged, input_ids in rows:
                # An alignment outlives its model.
                if session.get(Result, row.id) is None:
                    insert_resource(session, row, staged, input_ids)
                    assign_title(session, row)
            session.flush()
            session.refresh(row)
            return row, True


def _store_tensor(staged: StagedObjects, tensor: Tensor) -> Json:
    writer = staged.create_writer()
    for block in iter_tensor_blocks(tensor):
        writer.append(block)
    return {**writer.manifest, "shape": list(tensor.shape)}


def _store_geometry(staged: StagedObjects, geometry: records.GeometryRecord) -> Json:
    return geometry.to_space().to_stored(staged.put_array)


def _compute_median(tensor: Tensor) -> float | None:
    values = load_tensor(tensor)
    return None if np.isnan(values).all() else float(np.nanmedian(values))


class _Importer:
    """Stages the objects of each row in `stack`, which discards those that are not committed."""

    def __init__(
        self, backend: Backend, model: records.ModelRecord, sha256: str, stack: ExitStack
    ) -> None:
        self._backend, self._model, self._sha256, self._stack = backend, model, sha256, stack
        self._id = generate_id(JobKind.MODEL, sha256)
        self._video_ids = self._resolve_video_ids()
        self._spaces = {k: resolve_space(backend, k, space) for k, space in model.spaces.items()}
        if len({space.model_dump_json() for space in self._spaces.values()}) < len(self._spaces):
            raise RequestError(f"Two of the spaces {list(self._spaces)} have the same options.")
        self._recordings = self._name_recordings(self._id, [*model.training, *model.pool])

    def stage_rows(self) -> list[_StagedRow]:
        """Return the rows with their objects and inputs. The model is last."""
        model = self._model
        alignments = [self._stage_alignment(model.alignment)] if model.alignment else []
        bases = [self._stage_basis(name, r) for name, r in model.reductions.items()]
        alignment_id = alignments[0][0].id if alignments else None
        return [*alignments, *bases, self._stage_model([r.id for r, *_ in bases], alignment_id)]

    def _resolve_video_ids(self) -> dict[str, str]:
        """Return the id that each video's file has here, or will have once it is uploaded."""
        digests = {
            key: next(
                (digest for digest in video.digests if re.fullmatch("[0-9a-f]{64}", digest)),
                hashlib.sha256(key.encode(errors="replace")).hexdigest(),
            )
            for key, video in self._model.videos.items()
        }
        is_listed = Video.sha256.in_(select_strings(digests.values()))
        with self._backend.database.begin_read() as session:
            ids = dict(session.execute(select(Video.sha256, Video.id).where(is_listed)).all())
        return {key: ids.get(d) or generate_id("video", d) for key, d in digests.items()}

    def _name_recordings(
        self, owner_id: str, recordings: Sequence[records.RecordingRecord]
    ) -> list[RecordingInfo]:
        named = []
        for index, recording in enumerate(recordings):
            run = recording.to_run(absent.build_absent_id(owner_id, index))
            events = tuple(replace(e, video=self._video_ids[e.video]) for e in run.events)
            named.append(
                RecordingInfo(replace(run, events=events), recording.subject, recording.space)
            )
        return named

    def _store_recordings(self, staged: StagedObjects, recordings: Sequence[RecordingInfo]) -> Json:
        videos, ids = {}, set(list_videos(recordings))
        for key, video in self._model.videos.items():
            if self._video_ids[key] not in ids:
                continue
            object_key = None
            if video.fingerprint is not None:
                np.save(buffer := io.BytesIO(), load_tensor(video.fingerprint))
                object_key = staged.put_bytes(buffer.getvalue())
            videos[self._video_ids[key]] = absent.AbsentVideo.from_attributes(
                video, shared_clips=[*map(asdict, video.shared_clips)], fingerprint=object_key
            )
        names = ("name", "source", "tr", "volume_count", "events", "skip", "start", "stop")
        entries = [
            absent.AbsentRecording(
                run={name: value for name, value in asdict(r.run).items() if name in names},
                subject=r.subject,
                space=r.space_description,
            )
            for r in recordings
        ]
        stored = absent.AbsentRecordings(recordings=entries, videos=videos)
        return {absent.DETAILS_KEY: stored.model_dump(mode="json")}

    def _build_row(
        self,
        kind: JobKind,
        part: str,
        parameters: Schema,
        summary: Schema,
        details: Json,
        labels: Sequence[str] = (),
    ) -> Result:
        """`part` distinguishes rows of one `kind`, and `labels` are the spaces that it reads."""
        digest = hashlib.sha256(f"{self._sha256} {part}".encode(errors="replace")).hexdigest()
        provenance = self._model.provenance
        origins = [origin for label in labels if (origin := self._model.spaces[label].extractor)]
        return Result(
            id=generate_id(kind, digest if part else self._sha256),
            kind=kind,
            title=f"Imported {kind}",
            summary=summary.model_dump(mode="json"),
            details=details,
            provenance={
                "inputs": {self._id: self._sha256},
                "pretrained": sorted({origin.pretrained for origin in origins} - {""}),
                "parameters": parameters.model_dump(mode="json"),
                "versions": {"cinevox": "unknown", "torch": "unknown"} | provenance.versions,
                "device": provenance.device,
                "precision": provenance.precision if labels else None,
            },
        )

    def _stage_basis(self, name: str, reduction: records.ReductionRecord) -> _StagedRow:
        staged, options = (
            self._stack.enter_context(stage_objects(self._backend)),
            self._model.options,
        )
        space, extraction = self._model.spaces[reduction.label], self._spaces[reduction.label]
        parameters = BasisParameters.from_attributes(
            extraction,
            videos=list_videos(self._recordings),
            training_rows=list_training_rows(self._recordings, space.rate),
            variance=options.variance,
            scaling=options.scaling,
            layer=reduction.layers[0].name if options.per_layer else None,
        )
        summary = BasisSummary(
            components=reduction.components.shape[0],
            layer_components={layer.name: layer.components for layer in reduction.layers},
            training_seconds=reduction.training_seconds,
        )
        details = BasisDetails.from_attributes(
            space,
            layers=[*map(asdict, reduction.layers)],
            mean=_store_tensor(staged, reduction.mean),
            components=_store_tensor(staged, reduction.components),
            scores=_store_tensor(staged, reduction.scores),
            rows={self._video_ids[key]: rows for key, rows in reduction.rows.items()},
        ).model_dump(mode="json")
        labels = [reduction.label]
        row = self._build_row(JobKind.BASIS, f"basis {name}", parameters, summary, details, labels)
        return row, staged, _list_network_ids([extraction])

    def _stage_alignment(self, alignment: records.AlignmentRecord) -> _StagedRow:
        staged = self._stack.enter_context(stage_objects(self._backend))
        recordings = self._name_recordings(
            generate_id(JobKind.ALIGNMENT, self._sha256), alignment.training
        )
        spans = {
            subject: list_spans([r for r in recordings if r.subject == subject])
            for subject in alignment.transforms
        }
        parameters = alignment_schemas.AlignmentParameters.from_attributes(
            None,
            subjects=spans,
            atlases=dict.fromkeys(spans, "absent" if alignment.has_atlas else None),
            training_spans=spans,
            test_spans={},
        )
        summary = alignment_schemas.AlignmentSummary(
            subjects=list(spans),
            pieces=len(next(iter(alignment.transforms.values())).regions),
            dimensions=self._model.geometry.space["voxels"],
            pull=alignment.prior_weight,
            isc_before=None,
            isc_after=None,
        )
        members = {
            subject: alignment_schemas.AlignedSubject.from_attributes(
                transform,
                voxels=_store_tensor(staged, transform.voxels),
                rotations=_store_tensor(staged, transform.rotations),
                geometry=_store_geometry(staged, transform.geometry),
                training_spans=spans[subject],
            )
            for subject, transform in alignment.transforms.items()
        }
        anchors = None if alignment.anchors is None else _store_tensor(staged, alignment.anchors)
        stored = alignment_schemas.AlignmentDetails(root=None, anchors=anchors, subjects=members)
        details = stored.model_dump(mode="json") | self._store_recordings(staged, recordings)
        row = self._build_row(JobKind.ALIGNMENT, "", parameters, summary, details)
        row.notes = ["This alignment was imported without its recordings, so no subject can join."]
        return row, staged, ()

    def _stage_model(self, basis_ids: list[str], alignment_id: str | None) -> _StagedRow:
        model, staged = self._model, self._stack.enter_context(stage_objects(self._backend))
        spans, count = list_spans(self._recordings), len(model.training)
        first, *others = self._spaces.values()
        space_fields: dict[str, Any] = {"features": self._spaces} if others else dict(first)
        parameters = model_schemas.ModelParameters(
            **space_fields,
            **vars(model.options),
            recordings=spans[:count],
            pool=spans[count:] or None,
            alignment=alignment_id,
        )
        mixture, pool_mixture = (
            m
            and model_schemas.StoredMixture(
                **{name: _store_tensor(staged, tensor) for name, tensor in vars(m).items()}
            )
            for m in (model.mixture, model.pool_mixture)
        )
        uploaded = {k: s for k, s in model.spaces.items() if self._spaces[k].uploaded}
        stored = model_schemas.ModelDetails.from_attributes(
            model.provenance,
            bases=basis_ids,
            weights=[_store_tensor(staged, weights) for weights in model.weights],
            hemodynamics=model_schemas.StoredHemodynamics.from_attributes(model.hemodynamics),
            time_constants=model.time_constants,
            mixture=mixture,
            pool_mixture=pool_mixture,
            imported=model_schemas.ImportDetails(
                sha256=self._sha256,
                provenance=asdict(model.provenance),
                unscaled_labels=[label for label, s in uploaded.items() if not s.is_tabular],
            ),
        )
        details = stored.model_dump(mode="json") | self._store_recordings(staged, self._recordings)
        details["geometry"] = _store_geometry(staged, model.geometry)
        summary = self._summarize_model(parameters)
        row = self._build_row(JobKind.MODEL, "", parameters, summary, details, list(model.spaces))
        row.name = "".join(filter(str.isprintable, model.provenance.title)).strip()[:200] or None
        row.arrays = {name: _store_tensor(staged, array) for name, array in model.arrays.items()}
        if not model.options.per_layer:
            row.arrays["weights"] = stored.weights[0]
        notes = [model.provenance.description, *model.notes, _IMPORT_NOTE]
        notes += [_UPLOAD_NOTE.format(self._spaces[label].network) for label in uploaded]
        row.notes = list(dict.fromkeys(filter(None, notes)))
        input_ids = [*basis_ids, *_list_network_ids([*self._spaces.values()])]
        return row, staged, [*input_ids, alignment_id] if alignment_id else input_ids

    def _summarize_model(self, parameters: model_schemas.ModelParameters) -> Schema:
        model = self._model
        layer_components = {
            name if parameters.per_layer else f"{name}/{layer.name}".removeprefix("/"): (
                layer.components
            )
            for name, reduction in model.reductions.items()
            for layer in reduction.layers
        }
        tr, *other_trs = {recording.tr for recording in model.training}
        alpha, pool_weight = load_tensor(model.arrays["alpha"]), model.arrays.get("pool_weight")
        return model_schemas.ModelSummary.from_attributes(
            model,
            subject=None if model.alignment else model.subjects[0],
            pooled_subjects=sorted({recording.subject for recording in model.pool}) or None,
            network=parameters.network,
            features=list(parameters.spaces) if parameters.features else None,
            layers=list(layer_components),
            components=model.component_count,
            layer_components=layer_components,
            hemodynamics=parameters.hemodynamics,
            tr=None if other_trs else tr,
            recordings=len({(r.source, r.events) for r in model.training}),
            runs_with_confounds=model.provenance.runs_with_confounds,
            voxels=len(alpha),
            voxels_left_out=int(np.isnan(alpha).sum()),
            median_cv_r=_compute_median(model.arrays["cv_r"]),
            ridge=parameters.ridge,
            median_pool_weight=None if pool_weight is None else _compute_median(pool_weight),
        )


def _list_network_ids(spaces: Sequence[ExtractionOptions]) -> list[str]:
    """An uploaded space has no row until its first upload."""
    return [space.network for space in spaces if not space.uploaded]
