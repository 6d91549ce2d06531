"""What some tests require beyond the Python environment, and how to provide it."""

import os

import pytest

INSTRUCTIONS = {
    "public data": "run `make test-data`",
    "servers": (
        "run `micromamba create -p /var/tmp/cinevox-servers -c conda-forge postgresql redis-server "
        "seaweedfs docker-compose wget`, and add /var/tmp/cinevox-servers/bin to PATH"
    ),
    "chromium": "install Chromium, for example with `apt-get install chromium`",
    "firefox": "run `apt-get install firefox-esr xvfb`, and get geckodriver from conda-forge",
    "wb_command": "install Workbench, for example with `apt-get install connectome-workbench`",
    "root": "run as root, which can mount a small file system",
}


def skip_or_fail(requirement):
    """Skip the test because `requirement` is missing. In CI, fail instead."""
    message = f"Missing: {requirement}. To enable, {INSTRUCTIONS[requirement]}."
    (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
