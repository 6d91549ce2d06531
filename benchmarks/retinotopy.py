"""The full pipeline on real V1 responses. Writes the figures of docs/retinotopy.md.

Usage: python -m benchmarks.retinotopy [GATES.safetensors]; without gates it trains them.
"""

import sys
from pathlib import Path

from benchmarks.measurement import run_server
from tests.support.data import DATA_DIRECTORY, upload_actions, upload_retinotopy

FIGURE_DIRECTORY = Path(__file__).parents[1] / "docs" / "figures"


def print_peak_table(client, first_half, second_half):
    for direction, train, test in (
        ("first to second half", first_half, second_half),
        ("second to first half", second_half, first_half),
    ):
        for options in ({}, {"hemodynamics": "canonical"}, {"hrf_peak": 3}):
            model = client.fit(recordings=[train], network="vgg16", frame_size=96, **options)
            evaluation = client.run("/evaluate", model=model.id, recordings=[test])
            print(
                f"{direction}, {options}: peak {model.summary['hrf_peak']:g} s, median cv_r "
                f"{model.summary['median_cv_r']:.2f}, r {evaluation.summary['median_r']:.2f}"
            )


def main():
    with run_server() as (_, client, _):
        if sys.argv[1:]:
            gates = client.upload_network(sys.argv[1])
        else:
            clips = upload_actions(client, DATA_DIRECTORY)
            gates = client.train(architecture="process-memory", frame_size=96, **clips).id
        (train, test), results = upload_retinotopy(client, DATA_DIRECTORY), {}
        print_peak_table(client, train, test)
        for name, network in (("cnn", "vgg16"), ("recurrent", gates)):
            model = client.fit(recordings=[train], network=network, frame_size=96, hrf_peak=3).id
            results[name] = client.run("/evaluate", model=model, recordings=[test])
            results[f"decoding, {name}"] = client.run("/decode", model=model, recordings=[test])
        recurrent_id, cnn_id = results["recurrent"].id, results["cnn"].id
        results["comparison"] = client.run("/compare", a=[recurrent_id], b=[cnn_id])
        results["maps"] = client.run("/maps", evaluation=recurrent_id, timescale=True)
        for name, result in results.items():
            print(name, result["summary"], *result["notes"], sep="\n  ")
        FIGURE_DIRECTORY.mkdir(exist_ok=True)
        for result_name, name in (
            ("cnn", "r"),
            ("comparison", "delta_z"),
            ("maps", "level"),
            ("maps", "trw"),
            ("maps", "accumulation"),
        ):
            png = results[result_name].figure(name)
            (FIGURE_DIRECTORY / f"retinotopy-{name}.png").write_bytes(png)


if __name__ == "__main__":
    main()
