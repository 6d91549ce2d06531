"""The effect of the default precision on predictions and maps.

Voxels are simulated from float32 features of montages of natural clips, at 224 pixels and one frame
per second. Both precisions are then fitted, and their predictions and maps are correlated.
Usage: python -m benchmarks.precision [GATES.safetensors]
"""

import sys

import numpy as np

from benchmarks.measurement import run_server
from tests.support import natural
from tests.support.data import DATA_DIRECTORY, upload_actions
from tests.support.simulation import compute_column_correlations

DURATION_SECONDS = {"train": 240, "test": 60}
VOXELS_PER_LAYER = 250


def main():
    rng, sources = np.random.default_rng(0), natural.load_sources(DATA_DIRECTORY, 224)
    with run_server() as (_, client, directory):
        if sys.argv[1:]:
            recurrent_network = client.upload_network(sys.argv[1])
        else:
            clips = upload_actions(client, DATA_DIRECTORY)
            recurrent_network = client.train(
                architecture="process-memory", frame_size=96, **clips
            ).id
        videos = [
            client.upload_video(
                natural.write_montage(directory / f"{name}.mp4", sources, seconds, rng)
            )
            for name, seconds in DURATION_SECONDS.items()
        ]
        for network in ("vgg16", recurrent_network):
            float32_features = [
                client.features(video=video, network=network, precision="float32", sampling="point")
                for video in videos
            ]
            layers = (
                np.vstack([result.array(layer) for result in float32_features])
                for layer in float32_features[0]["arrays"]
            )
            signals = np.hstack(
                [natural.plant_drives(rows, VOXELS_PER_LAYER, rng) for rows in layers]
            )
            train, test = (
                client.upload_recording(
                    natural.simulate_responses(signal, 1, rng), network, video=video, tr=1
                )
                for video, signal in zip(
                    videos, np.split(signals, [DURATION_SECONDS["train"]]), strict=True
                )
            )
            arrays_by_precision = []
            for precision in ("float32", "fast"):
                model = client.fit(
                    recordings=[train], network=network, precision=precision, sampling="point"
                )
                evaluation = client.evaluate(model=model, recordings=[test])
                maps = client.maps(evaluation=evaluation, min_r=-1, method="weights")
                names = maps["arrays"].keys() & {"r", "level", "trw", "ple"}
                arrays_by_precision.append(
                    {
                        "prediction": evaluation.array("prediction"),
                        **{name: maps.array(name) for name in names},
                    }
                )
                print(
                    f"{model['provenance']['precision']}: {model.summary['components']} components"
                )
            expected, actual = arrays_by_precision
            voxel_correlations = compute_column_correlations(
                expected["prediction"], actual["prediction"]
            )
            print(
                f"{network}, predictions by voxel: "
                f"median r {np.median(voxel_correlations):.5f}, "
                f"{np.mean(voxel_correlations >= 0.999):.1%} at 0.999 or more, "
                f"minimum {voxel_correlations.min():.4f}"
            )
            for name in sorted(expected):
                correlation = np.corrcoef(expected[name].ravel(), actual[name].ravel())[0, 1]
                print(f"  all of {name}: r {correlation:.5f}")


if __name__ == "__main__":
    main()
