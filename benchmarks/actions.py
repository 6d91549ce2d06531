"""Gate training on the Weizmann actions, for three seeds, and the resulting retinotopy models."""

import numpy as np

from benchmarks.measurement import measure_resources, run_server
from tests.support.data import DATA_DIRECTORY, upload_actions, upload_retinotopy


def main():
    with run_server() as (_, client, _):
        clips, (train, test) = (
            upload_actions(client, DATA_DIRECTORY),
            upload_retinotopy(client, DATA_DIRECTORY),
        )

        def evaluate_retinotopy(network):
            model = client.run("/models", recordings=[train], network=network, frame_size=96)
            summary = client.run("/evaluate", model=model["id"], recordings=[test])["summary"]
            return (
                f"median r {summary['median_r']:.3f}, {summary['significant']} significant, "
                f"HRF peak {model['summary']['hrf_peak']:g} s"
            )

        print(f"vgg16: {evaluate_retinotopy('vgg16')}")
        accuracies = []
        for seed in range(3):
            with measure_resources() as timing:
                network = client.run(
                    "/networks/train",
                    architecture="process-memory",
                    frame_size=96,
                    seed=seed,
                    **clips,
                )
            accuracies.append([network["summary"][name] for name in ("top1", "cnn_top1")])
            top1 = np.round(accuracies[-1], 3)
            print(
                f"seed {seed}: {timing.seconds:.0f} s, top-1 {top1}; "
                f"{evaluate_retinotopy(network['id'])}"
            )
        print("mean top-1: recurrent {:.1%}, CNN {:.1%}".format(*np.mean(accuracies, 0)))


if __name__ == "__main__":
    main()
