"""DINOv2-small through transformers and timm: Cinevox against plain loops, from file to features.

Both read one frame per second (`sampling="point"`), pool four blocks over a 4 × 4 grid and store
float16. Cinevox is timed through HTTP, from the request to the stored result. The loop decodes with
PyAV, runs at its best batch size and saves a file. Weights are loaded before either is timed. They
alternate, and the median of the rounds is reported.
Usage: python -m benchmarks.image_models [ROUND_COUNT]
"""

import sys
import time
from itertools import batched, islice

import av
import numpy as np
import psutil

from benchmarks.measurement import measure_resources, run_server
from tests.support.data import DATA_DIRECTORY
from tests.support.image_models import (
    compute_error,
    load_timm_reference,
    load_transformers_reference,
    pool_output,
)
from tests.support.videos import generate_texture, write_video

VIDEO = DATA_DIRECTORY / "videos" / "big_buck_bunny_0_30.webm"
TIMM_NAME = "vit_small_patch14_dinov2.lvd142m"
BATCH_SIZES = (1, 4, 16)


def iter_frames():
    """Yield the frame displayed at each whole second."""
    with av.open(str(VIDEO)) as container:
        container.streams.video[0].cctx.thread_type = "AUTO"
        displayed_frame, second = None, 0
        for frame in container.decode(video=0):
            if displayed_frame is None:
                start_time = frame.time
            elif frame.time - start_time > second + 1e-6:
                yield displayed_frame.to_ndarray(format="rgb24")
                second += 1
            displayed_frame = frame


def run_plain_loop(compute_outputs, frames, batch_size, output_path):
    batches = [
        [pool_output(output, 4) for output in compute_outputs(batch)[2::3]]
        for batch in batched(frames, batch_size, strict=False)
    ]
    layers = [np.concatenate(rows).astype(np.float16) for rows in zip(*batches, strict=True)]
    np.savez(output_path, *layers)
    return layers


def select_batch_size(compute_outputs, frames, output_path):
    def measure_seconds(batch_size):
        with measure_resources() as timing:
            run_plain_loop(compute_outputs, frames, batch_size, output_path)
        return timing.seconds

    compute_outputs(frames[:1])
    return min(BATCH_SIZES, key=measure_seconds)


def get_cpu_seconds(pid):
    processes = [root := psutil.Process(pid), *root.children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main():
    round_count = int(sys.argv[1]) if sys.argv[1:] else 3
    cases = {
        "hf:facebook/dinov2-small": load_transformers_reference("facebook/dinov2-small"),
        f"timm:{TIMM_NAME}": load_timm_reference(TIMM_NAME, 224),
    }
    with run_server() as (server, client, directory):
        video, output_path = client.upload_video(VIDEO), directory / "features.npz"
        warmup_video = client.upload_video(write_video(directory / "a.mp4", generate_texture(4), 1))
        for network, compute_outputs in cases.items():
            frames = list(islice(iter_frames(), max(BATCH_SIZES)))
            batch_size = select_batch_size(compute_outputs, frames, output_path)
            client.features(video=warmup_video, network=network, sampling="point")
            rounds = []
            for _ in range(round_count):
                plain_start = time.process_time()
                with measure_resources() as plain:
                    frames = iter_frames()
                    expected = run_plain_loop(compute_outputs, frames, batch_size, output_path)
                plain_cpu_seconds = time.process_time() - plain_start
                cpu_start = get_cpu_seconds(server.process.pid)
                with measure_resources(server.process.pid) as timing:
                    result = client.features(video=video, network=network, sampling="point")
                cpu_seconds = get_cpu_seconds(server.process.pid) - cpu_start
                rounds.append((timing.seconds, plain.seconds, cpu_seconds, plain_cpu_seconds))
                error = max(
                    compute_error(result.array(layer).astype("f4"), rows.astype("f4"))
                    for layer, rows in zip(result.summary["layers"], expected, strict=True)
                )
                client.delete(f"/results/{result.id}")
            seconds, plain_seconds, cpu_seconds, plain_cpu_seconds = np.median(rounds, 0)
            print(
                f"{network}, {len(expected[0])} frames: {seconds:.1f} s against {plain_seconds:.1f}"
                f" s at batch size {batch_size}, {plain_seconds / seconds:.2f}×; CPU time "
                f"{cpu_seconds:.1f} s against {plain_cpu_seconds:.1f} s; {timing.peak_gb:.1f} GB; "
                f"difference {error:.2%}"
            )


if __name__ == "__main__":
    main()
