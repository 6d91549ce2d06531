"""Versions of the methods, which enter job keys."""

from cinevox_services.schemas.base import Json

# By job kind, starting at 1. Increment one when a change alters its results, so that neither its
# stored results nor those computed from them are returned for new requests.
#
# A stored model keeps extracting features with the version that it was fitted with. The "features"
# and "gates" tasks must therefore keep supporting every earlier "features" version.
#
# "features" is passed to `sample_frames` as `decoding_version`. Training decodes its clips with the
# current one, so "network" is incremented with it.
METHODS_VERSIONS = {
    "alignment": 3,
    "comparison": 2,
    "decoding": 2,
    "evaluation": 2,
    "features": 2,
    "group": 2,
    "maps": 3,
    "model": 2,
    "network": 2,
    "prediction": 2,
}


def get_current_version(kind: str) -> int:
    return METHODS_VERSIONS.get(kind, 1)


def get_features_version(parameters: Json) -> int:
    """The extraction version recorded in a job's or a result's `parameters`."""
    return int(parameters.get("features_version", 1))
