"""Gate training on natural clips, and the recovery of planted windows and levels, through HTTP.

All responses are simulated. Five movies of 480 s are cut from the clips; four of them train.
"""

from collections import defaultdict
from itertools import product

import av
import numpy as np
import torch
from scipy.stats import spearmanr

from benchmarks.measurement import get_job_durations, run_server
from cinevox.datasets.layouts import read_dataset
from cinevox.datasets.transfer import upload_dataset
from cinevox_science.formats.gates import read_gates
from cinevox_science.maps.likelihood.bands import assign_bands
from cinevox_science.maps.memory import UnitMemory
from tests.support import planted, reference
from tests.support.data import DATA_DIRECTORY
from tests.support.videos import write_video

FRAME_SIZE, MOVIE_COUNT, MOVIE_SECONDS, VOXEL_COUNT = 32, 5, 480, 40
WINDOWS = (0, 0.8, 1.8, 5.8, 18.6)
HRFS = (("canonical", 4), ("canonical", 5), ("canonical", 6), ("glover", 5), ("gamma", 5))
NOISE_STDS = (0.5, 1.5)
TIME_CONSTANTS = (0, 2, 4, 8)
SIMULATION_COUNT, REGION_VOXEL_COUNT = 1000, 20


def write_movies(directory, rng):
    paths, frames = sorted((DATA_DIRECTORY / "ucf11").glob("*/*/*")), []
    for index in rng.permutation(len(paths)):
        if len(frames) < MOVIE_COUNT * MOVIE_SECONDS * 5:
            with av.open(str(paths[index])) as container:
                clip = list(container.decode(video=0))[::3]
            frames += [frame.to_ndarray(width=64, height=64, format="rgb24") for frame in clip]
    movies = np.split(np.array(frames[: MOVIE_COUNT * MOVIE_SECONDS * 5]), MOVIE_COUNT)
    return [
        write_video(directory / f"{i}.mp4", movie, 5, crf="15") for i, movie in enumerate(movies)
    ]


def measure_gates(movie, gates_path):
    """Return each unit's accumulation in `movie`, from the plain PyTorch network."""
    frames = reference.decode_reference_frames(movie, 5, FRAME_SIZE, MOVIE_SECONDS * 5)
    blocks = reference.iter_reference_blocks(reference.load_reference_vgg16(), frames, 64)
    steps = reference.iter_reference_states(blocks, read_gates(gates_path))
    gates = np.array(
        [torch.cat([gate.flatten() for gate in layers]).numpy() for _, layers in steps]
    )
    accumulation = planted.compute_accumulation(gates, 300)
    windows = planted.compute_windows(accumulation)
    print(
        f"gate values outside 0.01 to 0.99: {np.mean(np.abs(gates - 0.5) > 0.49):.1%}; windows "
        f"under 1 s: {np.mean(windows < 1):.1%}, over 40 s: {np.mean(windows > 40):.1%}"
    )
    return accumulation


def plant_voxels(pool, rng):
    """Return the responses, and by voxel its condition and its true window, level and tau."""
    responses, columns = [], defaultdict(list)

    def add_condition(name, draw, hrf=HRFS[1], noise_std=1.0, kind="ar1", tau=0):
        drives, windows, levels = draw
        signal = planted.convolve_rows(drives, *hrf, tau)
        responses.append(planted.add_noise(signal, noise_std, rng, kind))
        windows = np.full_like(windows, 3 * tau) if tau else windows
        for key, values in (("name", name), ("trw", windows), ("level", levels), ("tau", tau)):
            columns[key] += np.broadcast_to(values, windows.shape).tolist()

    for hrf in HRFS:
        for noise_std in NOISE_STDS:
            label = f"{hrf[0]} {hrf[1]} s, noise {noise_std}"
            for window in WINDOWS:
                draw = pool.draw_drives(rng, VOXEL_COUNT, window)
                add_condition(f"trw|{label}|{window}", draw, hrf, noise_std)
            for level in range(1, 5):
                draw = pool.draw_drives(rng, VOXEL_COUNT, level=level)
                add_condition(f"level|{label}|{level}", draw, hrf, noise_std)
    for _ in range(200):
        draw = pool.draw_drives(
            rng, 5, np.exp(rng.uniform(np.log(0.8), np.log(20))) * (rng.random() < 0.8)
        )
        hrf = rng.choice(planted.HRF_SHAPES), rng.uniform(4, 6)
        add_condition("random", draw, hrf, rng.uniform(0.5, 1.5), rng.choice(planted.NOISE_KINDS))
    for noise_std in NOISE_STDS:
        a, b = (pool.draw_drives(rng, VOXEL_COUNT, window) for window in (0.6, 16))
        draw = a[0] + b[0], np.sqrt(a[1] * b[1]), (a[2] + b[2]) / 2
        add_condition(f"trw|half 0.6 s and half 16 s|noise {noise_std}", draw, noise_std=noise_std)
        a, b = (pool.draw_drives(rng, VOXEL_COUNT, level=level) for level in (1, 3))
        draw = a[0] + b[0], np.sqrt(a[1] * b[1]), (a[2] + b[2]) / 2
        add_condition(f"level|half 1 and half 3|noise {noise_std}", draw, noise_std=noise_std)
    for tau in TIME_CONSTANTS:
        for name in ("timescale", "trw"):
            add_condition(
                f"{name}|constant gates|tau {tau}", pool.draw_drives(rng, VOXEL_COUNT, 0), tau=tau
            )
    return np.concatenate(responses, 2), {key: np.array(values) for key, values in columns.items()}


def print_recovery(maps, truth):
    truth, lines = truth | {"timescale": truth["tau"]}, defaultdict(list)
    names = [
        f"{name}{end}" for name in ("trw", "level", "timescale") for end in ("", "_low", "_high")
    ]
    arrays = {name: maps.array(name) for name in names}
    for condition in dict.fromkeys(truth["name"][truth["name"] != "random"]):
        (name, label, _), mask = condition.split("|"), truth["name"] == condition
        estimate, expected = np.nanmedian(arrays[name][mask]), np.median(truth[name][mask])
        lines[f"{name}, {label}"].append(f"{estimate:.1f} ({expected:.1f})")
    for label, cells in lines.items():
        print(f"{label}: {', '.join(cells)}")
    patterns = ("random", "{}|canonical", "{}|g", "{}|half", "{}|constant")
    for name, template in product(("level", "trw", "timescale"), patterns):
        pattern = template.format(name)
        mask = np.strings.startswith(truth["name"], pattern) & ~np.isnan(arrays[name])
        if not mask.any() or (name, pattern) == ("timescale", "random"):
            continue
        expected = truth[name][mask]
        low, high = arrays[f"{name}_low"][mask] - 1e-4, arrays[f"{name}_high"][mask] + 1e-4
        coverage = np.mean((low <= expected) & (expected <= high))
        print(f"{name} intervals, {pattern}: {coverage:.1%} of {mask.sum()} voxels")
    print(f"timescale: Spearman {spearmanr(arrays['timescale'][mask], expected).statistic:.2f}")


def print_region_tests(pool, features, accumulation, rng):
    """Each simulation has two regions with one window, and a third with twice that."""
    edges = np.cumsum([units.shape[2] for units in features[0].values()])[:-1]
    tables = (accumulation, np.ones_like(accumulation[:1]))
    memory = UnitMemory(
        *(dict(zip(reference.LAYERS, np.hsplit(t, edges), strict=True)) for t in tables)
    )
    windows = np.exp(rng.uniform(0, np.log(10), SIMULATION_COUNT)) * (
        rng.random(SIMULATION_COUNT) < 0.85
    )
    responses = []
    for window in np.outer(windows, [1, 1, 2]).ravel():
        drives = pool.draw_drives(rng, REGION_VOXEL_COUNT, window)[0][:-1]
        signal = planted.convolve_rows(drives, rng.choice(planted.HRF_SHAPES), rng.uniform(4, 6))
        noise = rng.uniform(0.5, 1.5), rng, rng.choice(planted.NOISE_KINDS), rng.uniform(0, 0.5)
        responses.append(planted.add_noise(signal, *noise))
    bands, responses = assign_bands(memory, reference.LAYERS), np.concatenate(responses, 2)
    likelihoods = planted.compute_window_likelihoods(*features, bands, responses)
    estimates = likelihoods.estimate_regions(
        np.arange(responses.shape[2]).reshape(-1, REGION_VOXEL_COUNT)
    )
    p = np.array(
        [[a.compute_p_value(b), a.compute_p_value(c)] for a, b, c in np.reshape(estimates, (-1, 3))]
    )
    print(
        f"regions that differ only in noise and HRF: p < 0.05 in {np.mean(p[:, 0] < 0.05):.1%}; "
        f"a doubled window is found in {np.mean(p[windows > 0, 1] < 0.05):.1%}"
    )


def measure_maps(client, directory, gates_path, seed):
    rng, network = np.random.default_rng(seed), client.upload_network(gates_path)
    movies = write_movies(directory, rng)
    videos, features = list(map(client.upload_video, movies)), []
    for name in ("vgg16", network):
        results = [client.features(video=v, network=name, frame_size=FRAME_SIZE) for v in videos]
        features.append(
            {n: np.array([r.array(n) for r in results], np.float32) for n in reference.LAYERS}
        )
    accumulation = measure_gates(movies[0], gates_path)
    levels = np.repeat([1, 2, 3, 4], [units.shape[2] for units in features[0].values()])
    units = (np.concatenate([*layers.values()], 2) for layers in features)
    pool = planted.UnitPool(*units, planted.compute_windows(accumulation), levels)
    responses, truth = plant_voxels(pool, rng)
    *training, test = (
        client.upload_recording(run, "planted", video=video, tr=planted.TR, time_axis=0)
        for run, video in zip(responses, videos, strict=True)
    )
    model = client.fit(recordings=training, network=network, frame_size=FRAME_SIZE)
    maps = client.maps(evaluation=client.evaluate(model=model, recordings=[test]), timescale=True)
    print(
        f"{maps.summary['voxels_mapped']:,} of {responses.shape[2]:,} voxels mapped in "
        f"{get_job_durations(client, 'maps')[0]:.0f} s. Medians, with the truth in parentheses:"
    )
    print_recovery(maps, truth)
    print_region_tests(pool, features, accumulation, rng)


def main():
    with run_server() as (_, client, directory):
        clips = upload_dataset(client, read_dataset("actions", DATA_DIRECTORY / "ucf11")).clips
        networks = []
        for seed in range(3):
            options = {"frame_size": FRAME_SIZE, "epochs": 5, "seed": seed, **clips}
            network = client.train(architecture="process-memory", **options)
            networks.append(network)
            print("seed {}: top-1 {top1:.1%}, CNN {cnn_top1:.1%}".format(seed, **network.summary))
        weights = client.connection.request("GET", f"/networks/{networks[1].id}/weights").content
        (directory / "gates").write_bytes(weights)
        measure_maps(client, directory, directory / "gates", seed=101)


if __name__ == "__main__":
    main()
