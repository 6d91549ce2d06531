"""Cinevox's methods, on arrays and files. Exports are lazy, so that `formats` loads no torch."""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "BandedVoxelRidge": "encoding.banded.estimator",
    "EncodingModel": "library.model",
    "FeatureSet": "features.feature_set",
    "InputError": "errors",
    "VoxelRidge": "encoding.ridge.estimator",
    "align_subjects": "analyses.alignment",
    "compare_models": "analyses.comparison",
    "compute_maps": "library.analyses",
    "compute_tuning": "library.tuning",
    "cross_validate": "library.cross_validation",
    "decode_responses": "library.analyses",
    "extract_features": "features.extract",
    "load_atlas": "library.inputs",
    "load_features": "library.feature_inputs",
    "load_recording": "library.inputs",
    "predict_amplitudes": "library.experiments",
    "summarize_group": "analyses.group",
    "train_network": "library.analyses",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)
