"""Record how long every unit of the recurrent network retains information."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cinevox_science.analyses.result import AnalysisResult
from cinevox_science.arrays import MemorySink, Sink, iter_column_blocks
from cinevox_science.features.extractor import Extractor, Media
from cinevox_science.features.networks.frame_extractor import FrameExtractor
from cinevox_science.features.networks.process_memory import ProcessMemory
from cinevox_science.formats.gates import GATE_FRAME_RATE
from cinevox_science.maps.gate_statistics import record_gates
from cinevox_science.maps.memory import UnitMemory
from cinevox_science.progress import Progress, ignore_progress


@dataclass(frozen=True, kw_only=True, repr=False)
class GateMemory(AnalysisResult):
    """`horizon` is the longest window in seconds; `segment_frames` is the spectra's length."""

    units: UnitMemory
    horizon: float
    segment_frames: int


def record_gate_memory(
    extractor: Extractor,
    videos: Sequence[Media],
    horizon: float,
    create_sink: Callable[[], Sink] = MemorySink,
    progress: Progress = ignore_progress,
) -> GateMemory:
    assert isinstance(extractor, FrameExtractor) and isinstance(extractor.network, ProcessMemory)
    lag_count = round(horizon * GATE_FRAME_RATE)
    statistics, layers = record_gates(
        extractor.network, videos, extractor.frame_size, lag_count, progress
    )
    accumulation, exponent = {}, {}
    for layer, units in layers.items():
        sink = create_sink()
        for block in iter_column_blocks(units.stop - units.start, lag_count):
            block_units = slice(units.start + block.start, units.start + block.stop)
            sink.append(statistics.compute_accumulation(block_units))
        accumulation[layer], exponent[layer] = (
            sink.finish(),
            statistics.compute_exponent(units)[None],
        )
    units_memory = UnitMemory(accumulation, exponent)
    return GateMemory(units=units_memory, horizon=horizon, segment_frames=statistics.segment_frames)
