"""Run examples/hcp-movies.toml through a server. Writes the figures of docs/hcp.md.

Usage: python -m benchmarks.hcp [DATA_DIRECTORY]; a server's earlier data directory is reused.
"""

import csv
import shutil
import sys
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from cinevox.local import LocalServer
from cinevox.study.analysis import StudyRunner
from cinevox.study.file import read_study
from cinevox_science.figures.rendering import create_figure, render_as_png
from cinevox_science.statistics.correlation import correlate_columns
from tests.support.data import DATA_DIRECTORY
from tests.support.harness import EXAMPLES_DIRECTORY

FIGURE_DIRECTORY = Path(__file__).parents[1] / "docs" / "figures"
SPACE_NAMES = {"wordnet": "WordNet labels", "low_level": "Low-level", "faces": "Faces"}
# In the order of the column `Lobe`, which continues with the left hemisphere.
LOBE_NAMES = (
    *("Prefrontal", "Motor", "Insula", "Parietal", "Temporal", "Occipital", "Limbic"),
    *("Cerebellum", "Subcortical", "Brainstem"),
)
# The seconds after a clip's onset that respond to the onset itself.
ONSET_SECONDS = 10


def read_table(name):
    text = (DATA_DIRECTORY / "hcp-movies" / name).read_text("utf-8-sig")
    return list(csv.DictReader(text.splitlines()))


def compute_clip_r(result):
    """Return the mean r within single clips, which excludes the contrast of film with rest."""
    prediction, measured = result.array("prediction"), result.array("measured")
    run_starts = np.cumsum([0, *(run["volumes"] for run in result.summary["runs"])])
    correlations = []
    for clip in read_table("clips.csv"):
        if not clip["clip_name"].startswith("testretest"):
            offset = run_starts[int(clip["run"][5]) - 1]
            rows = slice(
                offset + int(clip["start_tr"]) + ONSET_SECONDS, offset + int(clip["stop_tr"])
            )
            correlations.append(correlate_columns(prediction[rows], measured[rows]))
    return np.mean(correlations)


@render_as_png
def plot_parcels(maps, label):
    """Project the parcels' centers from the side and from above, with the largest values on top."""
    x, y, z = np.array(
        [[row[f"MNI_{a}"] for row in read_table("parcels.csv")] for a in "XYZ"], float
    )
    figure = Figure((1 + 2.1 * len(maps), 3.3))
    grid = figure.subplots(2, len(maps), squeeze=False)
    limit = max(np.percentile(values, 99) for values in maps.values())
    for column, (title, values) in zip(grid.T, maps.items(), strict=True):
        order = np.argsort(values)
        column[0].set_title(title)
        for axes, vertical in zip(column, (z, -x), strict=True):
            points = axes.scatter(
                y[order], vertical[order], 42, values[order], vmin=0, vmax=limit, linewidths=0
            )
            axes.set(aspect="equal")
            axes.set_axis_off()
    figure.colorbar(points, ax=grid, label=label, shrink=0.8)
    return figure


@render_as_png
def plot_lobes(split):
    lobes = np.array([(int(row["Lobe"]) - 1) % 10 for row in read_table("parcels.csv")])
    means = np.array([np.bincount(lobes, values) / np.bincount(lobes) for values in split.values()])
    order, (figure, axes) = np.argsort(-means.sum(0)), create_figure(6.4, 2.7)
    for index, (name, values) in enumerate(zip(split, means, strict=True)):
        axes.bar(np.arange(10) + 0.27 * (index - 1), values[order], 0.27, label=name)
    axes.set_xticks(range(10), np.array(LOBE_NAMES)[order], rotation=30, ha="right")
    axes.set_ylabel("Part of R²")
    axes.legend()
    return figure


def report_results(results):
    maps = {}
    for name in ("single", "pooled"):
        subjects = [r for key, r in results.items() if key[::2] == (name, "cross_validation")]
        group = results[name, "group", "r"]
        maps[name.capitalize()] = group.array("mean")
        print(
            f"{name}: mean r {np.mean([r.summary['mean_r'] for r in subjects]):.4f}, by subject "
            f"{[round(r.summary['mean_r'], 3) for r in subjects]}; within clips "
            f"{np.mean([*map(compute_clip_r, subjects)]):.4f}; significant parcels "
            f"{np.mean([r.summary['significant'] for r in subjects]):.0f} a subject, and "
            f"{np.sum(group.array('q') < 0.01)} in the group (factor "
            f"{group.summary.get('se_factor')}); "
            f"best parcel {group.array('mean').max():.2f}; HRF peaks "
            f"{np.unique([r.summary['fold_hrf_peaks'] for r in subjects], return_counts=True)}"
        )
    print(results["pooled against single", "comparison"].summary["overall"])
    split = {
        name: results["pooled", "group", f"r2_split of {label}"].array("mean")
        for label, name in SPACE_NAMES.items()
    }
    print({name: round(float(values.mean()), 4) for name, values in split.items()})
    for name, png in (
        ("r", plot_parcels(maps, "Held-out accuracy (r)")),
        ("split", plot_parcels(split, "Part of R²")),
        ("lobes", plot_lobes(split)),
    ):
        image = Image.open(BytesIO(png)).convert("RGB").quantize(96, dither=Image.Dither.NONE)
        image.save(FIGURE_DIRECTORY / f"hcp-{name}.png", optimize=True)


def main():
    with TemporaryDirectory() as directory:
        Path(directory, "hcp-movies").symlink_to(DATA_DIRECTORY / "hcp-movies")
        path = Path(shutil.copy(EXAMPLES_DIRECTORY / "hcp-movies.toml", directory))
        runner = StudyRunner(read_study(path))
        data_directory = Path(sys.argv[1]) if sys.argv[1:] else Path(directory, "server")
        with LocalServer(data_directory) as server, server.create_client(progress=False) as client:
            runner.run_analyses(client)
            print(*runner.notes, sep="\n")
            report_results(runner.results)


if __name__ == "__main__":
    main()
