"""The model card, in Markdown."""

import numpy as np

from cinevox_science.geometry.space import format_space
from cinevox_science.sharing.records import ModelRecord, SpaceRecord
from cinevox_science.sharing.tensor_file import load_tensor


def format_model_card(model: ModelRecord) -> str:
    provenance = model.provenance
    facts = {
        "Subjects": ", ".join(model.subjects) + ", in a common space" * bool(model.alignment),
        "Pooled subjects": ", ".join(sorted({recording.subject for recording in model.pool})),
        "Voxels": format_space(model.geometry.space),
        "Training data": f"{model.volumes:,} volumes; {model.training_seconds:,g} s of video",
        "Training videos": ", ".join(video.name for video in model.videos.values()),
        **{f"Features {k}".strip(): _describe_space(space) for k, space in model.spaces.items()},
        "Components": f"{model.component_count:,}",
        "Options": ", ".join(f"{name}={value!r}" for name, value in vars(model.options).items()),
        "HRF peak": "" if model.hrf_peak is None else f"{model.hrf_peak:g} s",
        "Median `cv_r`, on the training data": (
            f"{np.nanmedian(load_tensor(model.arrays['cv_r'])):.3f}"
        ),
        "Software": ", ".join(f"{name} {version}" for name, version in provenance.versions.items()),
    }
    sections = [
        f"# {provenance.title or 'Encoding model of ' + ', '.join(model.subjects)}",
        provenance.description,
        "\n".join(f"- {name}: {value}" for name, value in facts.items() if value),
        provenance.methods and f"## Methods\n\n{provenance.methods}",
        "## Notes\n\n" + "\n".join(f"- {note}" for note in model.notes) if model.notes else "",
        "## Use\n\nThe model predicts z-scored responses of these voxels only. Load it with "
        "`cinevox_science.EncodingModel.load`, or send it to a Cinevox server's `/models/import`. "
        "Evaluation on its training video is rejected. The file contains no responses.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _describe_space(space: SpaceRecord) -> str:
    if not (origin := space.extractor):
        name = f" `uploaded:{space.upload_name}`" * bool(space.upload_name)
        return f"user-supplied{name}, {space.layout.column_count:,} columns at {space.rate:g} Hz"
    parts = [
        f"`{origin.network}`, layers {', '.join(space.unit_counts)}",
        origin.frame_size and f"{origin.frame_size} pixels, {origin.sampling} sampling",
        origin.pooling and f"pooling {origin.pooling}",
        origin.pretrained and f"pretrained weights {origin.pretrained}",
        origin.weights_sha256 and f"included weights with SHA-256 {origin.weights_sha256}",
    ]
    return "; ".join(str(part) for part in parts if part)
