"""The record of a stored model. Its tensors are read from the object store on demand."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from sqlalchemy import select

from cinevox_api.analyses.absent_recordings import get_training_timing
from cinevox_api.analyses.network import get_network_spec
from cinevox_api.analyses.resolver import InputResolver
from cinevox_api.reporting.methods import build_methods_paragraph
from cinevox_api.uploads import sandbox
from cinevox_science.features.origin import FeatureOrigin
from cinevox_science.formats.fingerprint import compute_fingerprint
from cinevox_science.sharing import records, redaction
from cinevox_science.sharing.tensor_file import Tensor
from cinevox_science.timing.recordings import RecordingInfo, list_videos
from cinevox_science.timing.runs import SharedClip
from cinevox_services.backend import Backend
from cinevox_services.db.absent_recordings import AbsentVideo, load_absent_recordings
from cinevox_services.db.database import get_or_raise
from cinevox_services.db.models import Blob, Recording, Result, Video, VideoFingerprint
from cinevox_services.db.queries import get_all_or_raise
from cinevox_services.db.sql import select_strings
from cinevox_services.runtime.temporary_directories import create_temporary_directory
from cinevox_services.schemas.analyses.alignment import AlignmentResult
from cinevox_services.schemas.analyses.basis import BasisResult
from cinevox_services.schemas.analyses.model import ModelResult, StoredMixture
from cinevox_services.schemas.analyses.network import NetworkResult
from cinevox_services.schemas.base import Json
from cinevox_services.schemas.enums import UPLOADED_PREFIX
from cinevox_services.schemas.options import Span


def build_model_record(backend: Backend, id: str, description: str | None) -> records.ModelRecord:
    """`description` replaces that of an imported model's card."""
    with backend.database.begin_read() as session:
        exporter = _Exporter(backend, InputResolver(session, backend.settings), id)
        record, videos = exporter.build_record(), exporter.list_unfingerprinted_videos()
    # Outside the transaction, since this decodes the videos.
    for key, video in videos.items():
        fingerprint = _create_fingerprint(backend, video)
        record.videos[key] = replace(record.videos[key], fingerprint=fingerprint)
    provenance = replace(
        record.provenance, description=description or record.provenance.description
    )
    return replace(record, provenance=provenance)


def _create_fingerprint(backend: Backend, video: Video) -> Tensor:
    with create_temporary_directory(backend.settings) as directory:
        path = backend.store.fetch_file(video.object_key, Path(directory))
        fingerprint = sandbox.run_in_sandbox(compute_fingerprint, path, video.duration)
    np.save(buffer := io.BytesIO(), fingerprint)
    with backend.database.begin_write() as session:
        session.merge(VideoFingerprint(video_id=video.id, content=buffer.getvalue()))
    return fingerprint


class _Exporter:
    """Reads one model and its inputs within a transaction."""

    def __init__(self, backend: Backend, inputs: InputResolver, id: str) -> None:
        self._backend, self._inputs, self._session = backend, inputs, inputs.session
        self._model = inputs.get_result(ModelResult, id)
        parameters = self._model.parameters
        self._alignment = (
            inputs.get_result(AlignmentResult, parameters.alignment)
            if parameters.alignment
            else None
        )
        aligned_spans = self._alignment.training_spans if self._alignment else []
        span_lists = parameters.recordings, parameters.pool or [], aligned_spans
        self._training, self._pool, self._aligned = (
            get_training_timing(inputs, spans) for spans in span_lists
        )
        self._uploaded_videos: dict[str, Video] = {}
        videos: dict[str, records.VideoRecord] = {}
        for spans, recordings in zip(
            span_lists, (self._training, self._pool, self._aligned), strict=True
        ):
            videos |= self._describe_videos(spans, recordings)
        self._keys = {id: f"{id.partition('_')[2][:8]} ({v.name})" for id, v in videos.items()}
        self._videos = {self._keys[id]: video for id, video in videos.items()}

    def list_unfingerprinted_videos(self) -> dict[str, Video]:
        """Return, by key, the videos and sound files whose fingerprint no job computed."""
        return {
            self._keys[id]: video
            for id, video in self._uploaded_videos.items()
            if video.has_file
            and video.kind != "image"
            and self._videos[self._keys[id]].fingerprint is None
        }

    def build_record(self) -> records.ModelRecord:
        model, open_array = self._model, self._backend.open_array
        parameters, summary, details = model.parameters, model.summary, model.details
        bases = [self._inputs.get_result(BasisResult, id) for id in details.bases]
        parts = list(zip(parameters.reductions, parameters.reduction_labels, bases, strict=True))
        ids = select_strings(r.run.name for r in (*self._training, *self._pool))
        filenames = self._session.scalars(select(Recording.name).where(Recording.id.in_(ids)))
        option_names = set(records.OptionsRecord.__dataclass_fields__)
        return records.ModelRecord(
            id=model.id,
            options=records.OptionsRecord(**{n: getattr(parameters, n) for n in option_names}),
            provenance=self._describe_provenance(),
            notes=redaction.redact_notes(model.notes, filenames),
            spaces={
                label: self._describe_space(label, [b for _, other, b in parts if other == label])
                for label in parameters.spaces
            },
            reductions={name: self._describe_basis(label, basis) for name, label, basis in parts},
            hemodynamics=records.HemodynamicsRecord(**dict(details.hemodynamics)),
            hrf_peak_scores=summary.hrf_peak_scores,
            time_constants=details.time_constants,
            volumes=summary.volumes,
            fraction_at_min_alpha=summary.fraction_at_min_alpha,
            fraction_at_max_alpha=summary.fraction_at_max_alpha,
            geometry=self._describe_geometry(model.geometry),
            weights=[*map(open_array, details.weights)],
            arrays={name: open_array(m) for name, m in model.arrays.items() if name != "weights"},
            mixture=self._describe_mixture(details.mixture),
            pool_mixture=self._describe_mixture(details.pool_mixture),
            videos=self._videos,
            training=redaction.describe_recordings(self._training, self._keys),
            pool=redaction.describe_recordings(self._pool, self._keys),
            alignment=self._describe_alignment(self._alignment) if self._alignment else None,
        )

    def _describe_provenance(self) -> records.ProvenanceRecord:
        model, row = self._model, get_or_raise(self._session, Result, self._model.id)
        if imported := model.details.imported:
            return replace(records.ProvenanceRecord(**imported.provenance), title=row.name or "")
        return records.ProvenanceRecord(
            title=row.name or "",
            methods=build_methods_paragraph(self._inputs, [row]),
            runs_with_confounds=model.summary.runs_with_confounds,
            fold_count=model.details.fold_count,
            gap_seconds=model.details.gap_seconds,
            peak_significance_level=model.details.peak_significance_level,
            **{name: model.provenance[name] for name in ("versions", "device", "precision")},
        )

    def _describe_space(self, label: str, bases: Sequence[BasisResult]) -> records.SpaceRecord:
        options, details = self._model.parameters.spaces[label], bases[0].details
        space = records.SpaceRecord(
            unit_counts={x["name"]: x["units"] for basis in bases for x in basis.details.layers},
            rate=details.rate,
            offset=details.offset,
        )
        if layout := options.uploaded:
            imported = self._model.details.imported
            return replace(
                space,
                origin=redaction.describe_zero_baseline(layout.column_count),
                upload_name=options.network.removeprefix(UPLOADED_PREFIX),
                columns=layout.columns,
                categorical=layout.categorical,
                is_tabular=not (imported and label in imported.unscaled_labels),
                has_zero_baseline=True,
            )
        network = self._inputs.get_result(NetworkResult, options.network)
        origin = FeatureOrigin(
            get_network_spec(self._inputs, network.id).name,
            ", ".join(bases[0].provenance["pretrained"]),
            network.digest,
            options.frame_size,
            options.precision,
            options.features_version,
            options.sampling,
            options.pooling,
        )
        key = network.details.weights
        return replace(space, extractor=origin, weights=self._open_bytes(key) if key else None)

    def _open_bytes(self, key: str) -> Tensor:
        size = self._session.get_one(Blob, key).size
        manifest = {"axis": 1, "shape": [size], "dtype": "|u1", "tiles": [[key, 1, size]]}
        return self._backend.open_array(manifest)

    def _describe_basis(self, label: str, basis: BasisResult) -> records.ReductionRecord:
        details, open_array = basis.details, self._backend.open_array
        return records.ReductionRecord(
            label=label,
            layers=[records.LayerRecord(**layer) for layer in details.layers],
            mean=open_array(details.mean),
            components=open_array(details.components),
            scores=open_array(details.scores),
            rows={self._keys[id]: rows for id, rows in details.rows.items()},
            training_seconds=basis.summary.training_seconds,
        )

    def _describe_geometry(self, geometry: Json | None) -> records.GeometryRecord:
        assert geometry is not None
        manifest = geometry.get("parcels")
        return records.GeometryRecord(
            space=geometry["space"],
            positions=self._backend.open_array(geometry["positions"]),
            parcels=self._backend.open_array(manifest) if manifest else None,
        )

    def _describe_mixture(self, mixture: StoredMixture | None) -> records.MixtureRecord | None:
        if mixture is None:
            return None
        return records.MixtureRecord(
            **{name: self._backend.open_array(manifest) for name, manifest in mixture}
        )

    def _describe_alignment(self, alignment: AlignmentResult) -> records.AlignmentRecord:
        open_array, anchors = self._backend.open_array, alignment.details.anchors
        return records.AlignmentRecord(
            space_id=alignment.space_id,
            transforms={
                subject: records.TransformRecord(
                    regions=member.regions,
                    voxels=open_array(member.voxels),
                    rotations=open_array(member.rotations),
                    geometry=self._describe_geometry(member.geometry),
                )
                for subject, member in alignment.details.subjects.items()
            },
            anchors=open_array(anchors) if anchors else None,
            prior_weight=alignment.summary.pull,
            has_atlas=any(alignment.parameters.atlases.values()),
            training=redaction.describe_recordings(self._aligned, self._keys),
        )

    def _describe_videos(
        self, spans: Sequence[Span], recordings: Sequence[RecordingInfo]
    ) -> dict[str, records.VideoRecord]:
        ids = list_videos(recordings)
        if absent := load_absent_recordings(self._session, spans):
            return {id: self._describe_absent_video(absent.videos[id]) for id in ids}
        self._uploaded_videos |= {v.id: v for v in get_all_or_raise(self._session, Video, ids)}
        clips: Mapping[str, Sequence[SharedClip]] = recordings[0].run.shared_clips if ids else {}
        query = select(VideoFingerprint).where(VideoFingerprint.video_id.in_(select_strings(ids)))
        fingerprints = {
            r.video_id: np.load(io.BytesIO(r.content)) for r in self._session.scalars(query)
        }
        descriptions = {}
        for id in ids:
            video = self._uploaded_videos[id]
            name = redaction.strip_directories(video.name)
            digests = [video.sha256] if video.has_file else []
            descriptions[id] = records.VideoRecord(
                name=name,
                aliases=[name],
                digests=digests + [redaction.hash_video_name(video.name)] * (name != video.name),
                shared_clips=list(clips.get(id, ())),
                fingerprint=fingerprints.get(id),
            )
        return descriptions

    def _describe_absent_video(self, video: AbsentVideo) -> records.VideoRecord:
        key, store = video.fingerprint, self._backend.store
        return records.VideoRecord(
            name=video.name,
            aliases=video.aliases,
            digests=video.digests,
            shared_clips=[SharedClip(**clip) for clip in video.shared_clips],
            fingerprint=np.load(io.BytesIO(b"".join(store.stream_object(key)))) if key else None,
        )
