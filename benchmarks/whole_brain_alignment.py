"""/align of two simulated subjects in all of Glasser's regions: 91,282 voxels, 600 volumes.

It imports only the client, so an earlier release's interpreter can run this file for comparison.
Usage: python benchmarks/whole_brain_alignment.py PUBLIC_DATA_DIRECTORY [SEED]
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import nibabel as nib
import numpy as np
import psutil
from nibabel.cifti2 import BrainModelAxis, SeriesAxis

from cinevox import Client
from cinevox.local import LocalServer

VOLUME_COUNT, SUBCORTICAL_VOXEL_COUNT, SOURCE_COUNT = 600, 31_870, 10


def simulate_subjects(labels, rng, anatomical_fraction=0.5, responsive_fraction=0.3):
    """Return two subjects' (volume_count, voxel_count) responses. A responsive region mixes common
    sources, and `anatomical_fraction` of the loadings' variance is common to the subjects."""
    subjects = rng.standard_normal((2, VOLUME_COUNT, len(labels)), np.float32)
    for label in np.unique(labels[labels > 0]):
        if rng.random() < responsive_fraction:
            indices = np.flatnonzero(labels == label)
            sources = rng.normal(0, rng.random() / SOURCE_COUNT**0.5, (VOLUME_COUNT, SOURCE_COUNT))
            common, *individual = rng.normal(size=(3, SOURCE_COUNT, len(indices)))
            loadings = anatomical_fraction**0.5 * common
            loadings = loadings + (1 - anatomical_fraction) ** 0.5 * np.array(individual)
            subjects[:, :, indices] += sources @ loadings
    return subjects


def load_grayordinates(atlas_path):
    """Return the atlas's vertices followed by a synthetic subcortex, and their labels."""
    atlas = nib.Nifti2Image.from_filename(atlas_path)
    mask = np.zeros((91, 109, 91), bool)
    mask.flat[:SUBCORTICAL_VOXEL_COUNT] = True
    cortex = atlas.header.extensions[0].get_content().get_axis(1)
    labels = np.pad(np.ravel(atlas.dataobj), (0, SUBCORTICAL_VOXEL_COUNT))
    return cortex + BrainModelAxis.from_mask(mask, "ThalamusLeft", np.eye(4)), labels


def write_noise_video(path, rng):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 1, width=32, height=32)
        for frame in rng.integers(0, 256, (VOLUME_COUNT, 32, 32, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return path


def get_server_cpu_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def time_alignment(data_directory, seed):
    atlas_path, rng = data_directory / "brain-files/glasser.dlabel.nii", np.random.default_rng(seed)
    voxel_axis, labels = load_grayordinates(atlas_path)
    with TemporaryDirectory() as directory, LocalServer(Path(directory, "server")) as server:
        client, subjects = Client(server.url, server.key, progress=False), {}
        video = client.upload_video(write_noise_video(Path(directory, "video.mp4"), rng))
        for index, responses in enumerate(simulate_subjects(labels, rng)):
            path = Path(directory, "run.dtseries.nii")
            nib.Cifti2Image(responses, (SeriesAxis(0, 1, VOLUME_COUNT), voxel_axis)).to_filename(
                path
            )
            subjects[f"s{index}"] = [client.upload_recording(path, f"s{index}", video=video)]
        atlas = client.upload_atlas(atlas_path)
        # A small job waits for the compute process to start, which is not timed.
        small = {
            name: [client.upload_recording(rng.random((VOLUME_COUNT, 5)), name, video=video, tr=1)]
            for name in "ab"
        }
        client.align(subjects=small)
        start_time, start_cpu_seconds = time.perf_counter(), get_server_cpu_seconds()
        summary = client.align(subjects=subjects, atlas=atlas).summary
        print(
            f"{summary['pieces']} regions: {time.perf_counter() - start_time:.1f} s, "
            f"{get_server_cpu_seconds() - start_cpu_seconds:.1f} s of CPU; prior weight "
            f"{summary['pull']:g}, ISC {summary['isc_before']:.5f} to {summary['isc_after']:.5f}"
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        time_alignment(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
    else:
        from tests.support.data import DATA_DIRECTORY

        time_alignment(DATA_DIRECTORY, 0)
