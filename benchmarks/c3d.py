"""C3D through HTTP: extraction against plain float32 PyTorch, and training on the actions.

The extraction weights are random, which does not affect the speed. Cinevox is timed from a 720p
file to stored features; the peer receives decoded clips.
"""

import numpy as np
import torch

from benchmarks.extraction import ROUND_COUNT, VIDEO
from benchmarks.measurement import measure_resources, run_server
from tests.support import reference
from tests.support.data import DATA_DIRECTORY, upload_actions
from tests.support.plain_c3d import PlainC3d


def measure_extraction(client, directory):
    plain_c3d = PlainC3d()
    frames = reference.decode_reference_frames(VIDEO, 16, 112, 480, is_normalized=False)
    clips = frames.permute(0, 2, 3, 1).unflatten(0, (30, 16))

    def measure_peer_rate(clips, batch_size):
        with measure_resources() as timing:
            for batch in clips.split(batch_size):
                plain_c3d(batch)
        return len(clips) / timing.seconds

    measure_peer_rate(clips[:1], 1)
    batch_size = max((1, 2, 4, 8), key=lambda size: measure_peer_rate(clips[:8], size))
    torch.save(plain_c3d.build_checkpoint("DavideA"), directory / "c3d.pth")
    request = {"network": client.upload_network(directory / "c3d.pth", "c3d")}
    client.run(
        "/features",
        video=client.upload_video(DATA_DIRECTORY / "videos" / "dolbyVision-hdr.MOV"),
        **request,
    )
    request["video"], rates_by_round = client.upload_video(VIDEO), []
    for _ in range(ROUND_COUNT):
        with measure_resources() as timing:
            result = client.run("/features", **request)
        client.delete(f"/results/{result['id']}")
        rates_by_round.append((30 / timing.seconds, measure_peer_rate(clips, batch_size)))
    cinevox_rate, peer_rate = np.median(rates_by_round, 0)
    print(
        f"clips/s: Cinevox {cinevox_rate:.2f}, plain {peer_rate:.2f} "
        f"(batch {batch_size}): {cinevox_rate / peer_rate:.2f}×"
    )


def measure_training(client):
    clips = upload_actions(client, DATA_DIRECTORY)
    with measure_resources() as timing:
        network = client.run("/networks/train", architecture="c3d", **clips)
    print(f"top-1 {network['summary']['top1']:.1%} (chance 10%) in {timing.seconds:.0f} s")
    print(f"loss by epoch: {network.array('loss').round(2)}")


def main():
    with run_server() as (_, client, directory):
        measure_extraction(client, directory)
        measure_training(client)


if __name__ == "__main__":
    main()
