"""Ten epochs of gate training on 20 action clips at 96 pixels, against a plain float32 loop.

The peer receives decoded frames, pads its batches, and runs the trunk in every epoch.
"""

import time

import torch
from torch.nn import functional

from benchmarks.measurement import (
    list_environments,
    measure_resources,
    print_comparison,
    run_server,
)
from cinevox.datasets.layouts import read_dataset
from cinevox_science.formats.gates import GATE_SHAPES
from cinevox_science.formats.video import count_samples, probe_video
from tests.support import reference
from tests.support.data import DATA_DIRECTORY

FRAME_SIZE, EPOCH_COUNT = 96, 10
GFLOP_PER_FRAME = {"trunk": 30.7 * (FRAME_SIZE / 224) ** 2, "gates": 7.2 * (FRAME_SIZE / 224) ** 2}


def run_reference_training(clips, labels):
    """Return the last epoch's loss, and the seconds spent in the trunk."""
    torch.manual_seed(0)
    trunk, trunk_seconds = reference.load_reference_vgg16(), 0.0
    shapes = (*GATE_SHAPES.values(), (1408, int(labels.max()) + 1))
    *weights, classifier = [
        torch.empty(shape).uniform_(-0.01, 0.01).requires_grad_() for shape in shapes
    ]
    optimizer = torch.optim.Adam([*weights, classifier], 1e-3)
    for _ in range(EPOCH_COUNT):
        loss_sum = 0.0
        for batch in torch.randperm(len(clips)).split(10):
            start = time.perf_counter()
            blocks = [
                list(reference.iter_reference_blocks(trunk, clips[index], 8)) for index in batch
            ]
            trunk_seconds += time.perf_counter() - start
            frame_counts, states = torch.tensor([len(frames) for frames in blocks]), None
            for window in torch.arange(frame_counts.max()).split(20):
                losses = []
                for frame_index in window:
                    step_blocks = [frames[min(frame_index, len(frames) - 1)] for frames in blocks]
                    phi = [torch.cat(layer) for layer in zip(*step_blocks, strict=True)]
                    states, _ = reference.compute_reference_step(states, phi, weights)
                    features = functional.dropout(
                        torch.cat([state.mean((2, 3)) for state in states], 1), 0.7
                    )
                    clip_losses = functional.cross_entropy(
                        features @ classifier, labels[batch], reduction="none"
                    )
                    losses.append(clip_losses[frame_index < frame_counts])
                optimizer.zero_grad()
                torch.cat(losses).mean().backward()
                torch.nn.utils.clip_grad_norm_([*weights, classifier], 5)
                optimizer.step()
                states = [state.detach() for state in states]
                loss_sum += torch.cat(losses).sum().item()
    return loss_sum / sum(map(len, clips)), trunk_seconds


def main():
    all_clips = read_dataset("actions", DATA_DIRECTORY / "actions").clips
    train_clips = [clip for clip in all_clips if clip.split == "train"][::3][:20]
    labels = sorted({clip.label for clip in train_clips})
    frame_counts = [count_samples(probe_video(clip.video).duration, 5) for clip in train_clips]
    frames = [
        reference.decode_reference_frames(clip.video, 5, FRAME_SIZE, frame_count)
        for clip, frame_count in zip(train_clips, frame_counts, strict=True)
    ]
    with measure_resources() as peer_timing:
        peer_loss, trunk_seconds = run_reference_training(
            frames, torch.tensor([labels.index(clip.label) for clip in train_clips])
        )
    cached_peer_seconds = peer_timing.seconds - trunk_seconds * (1 - 1 / EPOCH_COUNT)
    for name, settings in list_environments():
        with run_server(settings) as (server, client, _):
            clips = [
                {"video": client.upload_video(clip.video), "label": clip.label}
                for clip in train_clips
            ]
            validation_clip = {
                "video": client.upload_video(all_clips[1].video),
                "label": all_clips[1].label,
            }
            client.features(
                video=validation_clip["video"], network="vgg16", frame_size=FRAME_SIZE
            )  # Warm-up.
            with measure_resources(server.process.pid) as timing:
                network = client.train(
                    architecture="process-memory",
                    train=clips,
                    validation=[validation_clip],
                    frame_size=FRAME_SIZE,
                    epochs=EPOCH_COUNT,
                    gate_inputs="raw",  # As in the plain loop. Both settings run the same code.
                )
            cinevox_loss = network.array("loss")[-1]
        assert abs(cinevox_loss - peer_loss) < 0.3 * peer_loss, (cinevox_loss, peer_loss)
        print_comparison(
            name,
            timing,
            peer_timing,
            sum(frame_counts)
            * (GFLOP_PER_FRAME["trunk"] + 2.6 * EPOCH_COUNT * GFLOP_PER_FRAME["gates"]),
        )
        print(
            f"  last loss {cinevox_loss:.2f} and {peer_loss:.2f}; "
            f"{cached_peer_seconds / timing.seconds:.1f}× if the peer ran its trunk once"
        )


if __name__ == "__main__":
    main()
