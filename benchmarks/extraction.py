"""Recurrent features at 224 pixels: Cinevox through HTTP, against plain float32 PyTorch.

Cinevox is timed from the request to stored features, decoding included. The peer receives
decoded frames and stores nothing. They alternate, and the median of three rounds is reported.
Usage: python -m benchmarks.extraction [GATES.safetensors]
"""

import copy
import sys
from itertools import islice
from pathlib import Path

import av
import numpy as np
import torch

from benchmarks.measurement import (
    NO_BFLOAT16_ENVIRONMENT,
    measure_matmul_rate,
    measure_resources,
    run_server,
)
from cinevox_science.compute.device import get_fast_dtype
from cinevox_science.features.networks.process_memory import ProcessMemory
from cinevox_science.features.networks.vgg16 import Vgg16
from cinevox_science.formats.gates import GATE_SHAPES, read_gates, write_gates
from cinevox_science.formats.video import sample_frames
from tests.support import reference
from tests.support.data import DATA_DIRECTORY

VIDEO = DATA_DIRECTORY / "videos" / "big_buck_bunny_0_30.webm"
FRAME_COUNT = 146
ROUND_COUNT = 3
GFLOP_PER_FRAME = 37.9


def write_looped_video(path, loop_count):
    """Write the packets of `VIDEO` `loop_count` times."""
    with av.open(str(path), "w") as output:
        for loop_index in range(loop_count):
            with av.open(str(VIDEO)) as source:
                if loop_index == 0:
                    stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
                for packet in source.demux(video=0):
                    if packet.size:
                        packet.pts = packet.dts = packet.pts + 30_000 * loop_index
                        packet.stream = stream
                        output.mux(packet)
    return path


def run_peer(trunk, gates, frames, batch_size):
    with measure_resources() as timing:
        steps = reference.iter_reference_states(
            reference.iter_reference_blocks(trunk, frames, batch_size), gates
        )
        rows = reference.convert_to_rows([states for states, _ in islice(steps, 0, None, 5)])
    return len(frames) / timing.seconds, rows


def generate_random_gates():
    rng = np.random.default_rng(0)
    return {
        layer: rng.uniform(-0.01, 0.01, shape).astype(np.float32)
        for layer, shape in GATE_SHAPES.items()
    }


def create_compiled_benchmark(trunk, gates, frames, batch_size):
    """Return a function that times the peer with torch.compile, channels-last and bfloat16."""
    trunk = copy.deepcopy(trunk).to(torch.bfloat16, memory_format=torch.channels_last)
    weights = [
        torch.tensor(gates[layer]).to(torch.bfloat16, memory_format=torch.channels_last)
        for layer in reference.LAYERS
    ]
    frames = frames[: len(frames) // batch_size * batch_size].to(
        torch.bfloat16, memory_format=torch.channels_last
    )

    @torch.compile(options={"freezing": True})
    def process_batch(states, images):
        pooled_outputs = []
        for module in trunk:
            images = module(images)
            pooled_outputs += [images] * isinstance(module, torch.nn.MaxPool2d)
        for i in range(batch_size):
            states, _ = reference.compute_reference_step(
                states, [output[i : i + 1] for output in pooled_outputs[1:]], weights
            )
        return states

    @torch.no_grad()
    def measure_frame_rate():
        states = [0 * block for block in next(reference.iter_reference_blocks(trunk, frames[:1]))]
        with measure_resources() as timing:
            for images in frames.split(batch_size):
                states = process_batch(states, images)
        return len(frames) / timing.seconds

    return measure_frame_rate


def create_network_benchmark(gates):
    """Return a function that times Cinevox's network on decoded frames, like the peers."""
    network, frames = ProcessMemory(Vgg16(), gates), list(sample_frames(VIDEO, 5, 224, FRAME_COUNT))

    def measure_frame_rate():
        with measure_resources() as timing:
            list(network.iter_activations(frames))
        return FRAME_COUNT / timing.seconds

    return measure_frame_rate


def select_batch_size(trunk, gates, frames):
    """Use each size's best of three runs, so that timing noise does not penalize the peer."""
    return max(
        3 * (1, 2, 4, 8), key=lambda batch_size: run_peer(trunk, gates, frames[:8], batch_size)[0]
    )


def main():
    gates = read_gates(Path(sys.argv[1])) if sys.argv[1:] else generate_random_gates()
    trunk, frames = (
        reference.load_reference_vgg16(),
        reference.decode_reference_frames(VIDEO, 5, 224, FRAME_COUNT),
    )
    batch_size = select_batch_size(trunk, gates, frames)
    in_process_benchmarks = {"Cinevox from decoded frames": create_network_benchmark(gates)}
    if get_fast_dtype() == torch.bfloat16:  # Emulated bfloat16 is slower than the float32 peer.
        compiled_benchmark = create_compiled_benchmark(trunk, gates, frames, 2)
        in_process_benchmarks["torch.compile with bfloat16"] = compiled_benchmark
    for measure_frame_rate in in_process_benchmarks.values():
        measure_frame_rate()
    with run_server() as default_server, run_server(NO_BFLOAT16_ENVIRONMENT) as no_bfloat16_server:
        (weights := default_server[2] / "gates").write_bytes(write_gates(gates))

        def measure_extraction(deployment, precision, path, expected=None):
            server, client, _ = deployment
            request = {
                "video": client.upload_video(path),
                "network": client.upload_network(weights),
            }
            with measure_resources(server.process.pid) as timing:
                result = client.features(precision=precision, sampling="point", **request)
            errors = [
                np.linalg.norm(result.array(layer) - rows) / np.linalg.norm(rows)
                for layer, rows in (expected or {}).items()
            ]
            client.delete(f"/results/{result.id}")
            return (result.summary["seconds"] * 5 - 4) / timing.seconds, timing.peak_gb, errors

        cases = {
            "fast": (default_server, "fast"),
            "without bfloat16": (no_bfloat16_server, "fast"),
            "float32": (default_server, "float32"),
        }
        for case in cases.values():
            measure_extraction(
                *case, DATA_DIRECTORY / "videos" / "dolbyVision-hdr.MOV"
            )  # Loads the weights.
        rates_by_round, in_process_rates = [], []
        for _ in range(ROUND_COUNT):
            peer_rate, expected = run_peer(trunk, gates, frames, batch_size)
            measurements = [measure_extraction(*case, VIDEO, expected) for case in cases.values()]
            rates_by_round.append((peer_rate, *(rate for rate, _, _ in measurements)))
            in_process_rates.append(
                [measure_frame_rate() for measure_frame_rate in in_process_benchmarks.values()]
            )
        peer_rate, *cinevox_rates = np.median(rates_by_round, 0)
        print(
            f"frames/s by round (plain, {', '.join(cases)}): {np.round(rates_by_round, 1).tolist()}"
        )
        print(
            f"plain float32 PyTorch: {peer_rate:.1f} frames/s at its best batch size, {batch_size}"
        )
        for name, rate, (_, peak_gb, errors) in zip(
            cases, cinevox_rates, measurements, strict=True
        ):
            assert max(errors) < 0.03
            print(
                f"Cinevox, {name}: {rate:.1f} frames/s, {rate / peer_rate:.2f}×, "
                f"{peak_gb:.1f} GB, {rate * GFLOP_PER_FRAME / measure_matmul_rate():.0%} of "
                f"{measure_matmul_rate():.0f} GFLOP/s; error {max(errors):.4%}"
            )
        rate, peak_gb, _ = measure_extraction(
            *cases["fast"], write_looped_video(default_server[2] / "long.webm", 5)
        )
        print(f"150 s of video: {rate:.1f} frames/s, peak memory {peak_gb:.1f} GB")
    for name, rate in zip(in_process_benchmarks, np.median(in_process_rates, 0), strict=True):
        print(f"{name}: {rate:.1f} frames/s, {rate / peer_rate:.2f}×")


if __name__ == "__main__":
    main()
