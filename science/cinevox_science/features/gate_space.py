"""The process-memory network as a feature space.

Only extraction imports torch, which would take most of the time of an upload of gate weights.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cinevox_science.errors import InputError
from cinevox_science.features.extractor import Extractor, ExtractorOptions, FeatureSpace
from cinevox_science.features.spec import PROCESS_MEMORY
from cinevox_science.formats.frame_format import FrameRequest
from cinevox_science.formats.gates import GATE_FRAME_RATE, read_gates, write_gates


def _load_extractor(options: ExtractorOptions) -> Extractor:
    from cinevox_science.features.networks.process_memory import ProcessMemory
    from cinevox_science.features.networks.trunk_sharing import RecurrentExtractor
    from cinevox_science.features.networks.vgg16 import load_trunk

    gates = read_gates(Path(str(options.weights)))
    return RecurrentExtractor(ProcessMemory(load_trunk(options.precision), gates), options)


def _get_frame_request(options: ExtractorOptions) -> FrameRequest:
    from cinevox_science.features.networks.frame_extractor import get_frame_request

    return get_frame_request(options, GATE_FRAME_RATE)


def _convert_weights(path: Path, options: Mapping[str, Any]) -> tuple[bytes, list[str]]:
    if options:
        raise InputError(f"`{min(options)}` does not apply to gates, which take VGG16's input.")
    return write_gates(read_gates(path)), []


FEATURE_SPACE = FeatureSpace(
    lambda variant: PROCESS_MEMORY, _load_extractor, _convert_weights, _get_frame_request
)
