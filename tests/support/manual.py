"""The manual's code blocks, and simulated files under the names that they use."""

import re
from pathlib import Path

import numpy as np

from tests.support.videos import write_video
from tests.support.volume_subject import FRAME_RATE, SimulatedSubject

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)


def write_patch_movie(path, rng, scene_count):
    """Nine striped patches. Each scene is static for 3 s, so networks process it once.

    Returns the patches' contrast at `FRAME_RATE`, (frame_count, 3, 3).
    """
    contrast = rng.choice([0.0, 0.0, 0.5, 1.0], (scene_count, 3, 3))
    stripes = np.tile([120, 120, -120, -120], (48, 12))
    frames = (128 + contrast.repeat(16, 1).repeat(16, 2) * stripes).astype(np.uint8)
    write_video(path, list(frames[..., None].repeat(3, 3).repeat(3, 0)), 1, qp="0")
    return contrast.repeat(3 * FRAME_RATE, 0)


def write_example_files():
    """Write the files into the working directory."""
    rng = np.random.default_rng(0)
    subject, contrasts = SimulatedSubject(rng), {}
    subject.write_mask(Path("mask.nii.gz"))
    subject.write_atlas(Path("atlas.nii.gz"))
    for name, scene_count in (("test", 25), ("movie", 35)):
        contrasts[name] = write_patch_movie(Path(f"{name}.mp4"), rng, scene_count)
        subject.write_run(Path(f"{name}.nii.gz"), contrasts[name])
        np.save(f"{name}.mp4.annotations.npy", contrasts[name].reshape(-1, 9))
    subject.write_run(Path("movie-s2.nii.gz"), contrasts["movie"])
    for split in ("train", "validation"):
        for action in ("still", "turn"):
            Path("clips", split, action).mkdir(parents=True)
            frames = rng.integers(0, 256, (2, 48, 48, 3), np.uint8)
            indices = [0, 1, 0, 1, 0] if action == "turn" else [0] * 5
            write_video(Path("clips", split, action, "clip.mp4"), frames[indices], qp="0")


def write_quickstart_files():
    """Write the README's files. Its frames are 224 pixels wide, so the movie has few scenes."""
    rng = np.random.default_rng(1)
    subject = SimulatedSubject(rng)
    subject.write_mask(Path("mask.nii.gz"))
    subject.write_run(Path("movie.nii.gz"), write_patch_movie(Path("movie.mp4"), rng, 12))
    write_patch_movie(Path("new.mp4"), rng, 1)
