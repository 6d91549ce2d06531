"""The public data that tests and benchmarks read."""

import os
from pathlib import Path

from tests.support.requirements import skip_or_fail

_ROOT = Path(__file__).parents[2]
_DOWNLOAD_DIRECTORY = _ROOT / ".test-data"
_SHARED_DIRECTORY = _ROOT.parent / "shared" / "data"
DATA_DIRECTORY = Path(
    os.environ.get("CINEVOX_TEST_DATA")
    or (_SHARED_DIRECTORY if _SHARED_DIRECTORY.is_dir() else _DOWNLOAD_DIRECTORY)
)


class PublicData:
    """`PublicData() / name` is a data set's directory. The test is skipped if it is missing."""

    def __truediv__(self, name):
        if not (DATA_DIRECTORY / name).exists():
            skip_or_fail("public data")
        return DATA_DIRECTORY / name


def upload_actions(client, data_directory):
    """Upload the labeled clips. Return a training request's `train` and `validation` fields."""
    directory = data_directory / "actions"

    def upload_clips(list_name):
        paths = [Path(line.split()[0]) for line in (directory / list_name).read_text().splitlines()]
        return [
            {"video": client.upload_video(directory / path), "label": path.parent.name}
            for path in paths
        ]

    return {"train": upload_clips("trainlist01.txt"), "validation": upload_clips("testlist01.txt")}


def upload_retinotopy(client, data_directory):
    """Upload both halves of the retinotopy run. Return the training and the test recording id."""
    directory = data_directory / "retinotopy"
    return [
        client.upload_recording(
            directory / f"{half}.npy",
            "V1",
            video=client.upload_video(directory / f"{half}.mp4"),
            tr=1.317,
        )
        for half in ("train", "test")
    ]
