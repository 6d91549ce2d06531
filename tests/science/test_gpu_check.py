import os
import subprocess
import sys

import numpy as np
import pytest

from cinevox_science.gpu_check.runner import compute_difference

NO_GPU_MESSAGE = "No GPU was found, so the CUDA path was not checked."


def run_without_gpu(*arguments):
    command = [sys.executable, "-m", "cinevox_science.gpu_check", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr.splitlines()[-1]) == (1, NO_GPU_MESSAGE)
    return process.stdout.splitlines()


def test_check_fails_without_a_gpu():
    assert run_without_gpu() == []


def test_difference_is_that_of_the_worst_array_and_detects_nan():
    expected = [np.array([3, 4, np.nan]), np.array([1.0])]
    assert compute_difference([np.array([3, 5, np.nan]), np.array([1.1])], expected) == 0.2
    assert np.isnan(compute_difference([np.array([3, 4, 0.0]), np.array([1.0])], expected))


@pytest.mark.long
def test_every_case_runs_on_the_cpu():
    lines = run_without_gpu("--small")
    assert sum(line.startswith("ok") for line in lines) == 39
    assert sum(line.endswith("×") for line in lines) == 5
