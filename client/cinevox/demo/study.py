"""The demo's files, and the study file that describes them."""

from pathlib import Path

import numpy as np

from cinevox.demo.stimuli import Film
from cinevox.demo.subject import TIME_CONSTANTS, SimulatedSubject

SUBJECT = "simulated"
# A constant gate accumulates 95% of its state in three time constants. Without memory, the window
# is the network's step of 0.2 s.
WINDOWS = {region: max(3 * tau, 0.2) for region, tau in TIME_CONSTANTS.items()}
# Name prefix -> (film count, seconds, repeat count).
_FILMS = {"training": (4, 120, 1), "test": (3, 90, 2)}
_WINDOW_TEXT = ", ".join(f"{region} {seconds:g} s" for region, seconds in WINDOWS.items())
_STUDY_HEADER = f"""\
title = "Cinevox demo: a simulated study"
description = \"\"\"Generated films and a simulated subject; no real brain was measured. Planted \\
windows of the visual regions: {_WINDOW_TEXT}. The auditory region responds to the sound.\"\"\"

[atlas]
file = "simulated-regions.dlabel.nii"

[every_model]
hemodynamics = "canonical"

[models.vision]
network = "vgg16-memory"
frame_size = 32

[models."vision and sound".features]
vision = {{ network = "vgg16-memory", frame_size = 32 }}
sound = "audio-spectrum"

[every_run]
subject = "{SUBJECT}"
"""


def write_demo_study(directory: Path, seed: int = 0) -> Path:
    """Write the films, runs and atlas, and return the path of the study file."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    subject, sections = SimulatedSubject(rng), [_STUDY_HEADER]
    subject.write_atlas(directory / "simulated-regions.dlabel.nii")
    for prefix, (film_count, second_count, repeat_count) in _FILMS.items():
        for name in (f"simulated-{prefix}-{index + 1}" for index in range(film_count)):
            film = Film.generate(second_count, rng)
            video = film.write_video(directory / f"{name}.mp4")
            for repeat in range(repeat_count):
                run = subject.write_run(directory / f"{name}-run-{repeat + 1}.dtseries.nii", film)
                sections.append(f'[[runs]]\nfile = "{run.name}"\nvideo = "{video.name}"\n')
                sections[-1] += "test = true\n" * (prefix == "test")
    (directory / "study.toml").write_text("\n".join(sections), "utf-8")
    return directory / "study.toml"
