"""Running the cases on each device, in a process of its own, and printing the results."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cinevox_science.arrays import Array
from cinevox_science.gpu_check.cases import iter_cases
from cinevox_science.gpu_check.peers import iter_comparisons
from cinevox_science.gpu_check.random_models import write_models
from cinevox_science.gpu_check.stimuli import InputFiles

type _Results = dict[str, tuple[list[Array], float]]


def run_check(is_small: bool) -> int:
    """Return the number of cases that failed."""
    with TemporaryDirectory() as directory:
        files, cache_directory = InputFiles(Path(directory)), Path(directory, "hub")
        files.write(hd_seconds=2 if is_small else 240)
        write_models(cache_directory)
        # huggingface_hub reads these on import, so they apply only to the child processes.
        os.environ.update(HF_HUB_CACHE=str(cache_directory), HF_HUB_OFFLINE="1")
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context) as pool:
            expected = pool.submit(_run_on_cpu, files).result()
        with ProcessPoolExecutor(1, context) as pool:
            failure_count = pool.submit(_compare_with_cpu, files, expected).result()
            return failure_count + pool.submit(_time_peers, files, 20 if is_small else 1).result()


def compute_difference(actual: list[Array], expected: list[Array]) -> float:
    """Return the largest relative norm of a difference; NaN if a NaN is in only one array."""
    differences = []
    for array, reference in zip(actual, expected, strict=True):
        mask = ~(np.isnan(array) & np.isnan(reference))
        differences.append(
            np.linalg.norm((array - reference)[mask]) / np.linalg.norm(reference[mask])
        )
    return float(np.max(differences))


def _run_on_cpu(files: InputFiles) -> _Results:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # CUDA reads it on first use, not on import.
    return {case.name: _time_call(case.compute) for case in iter_cases(files)}


def _compare_with_cpu(files: InputFiles, expected: _Results) -> int:
    failure_count = 0
    for case in iter_cases(files):
        reference, cpu_seconds = expected[case.name]
        try:
            actual, seconds = _time_call(case.compute)
            difference = compute_difference(actual, reference)
            is_passing = difference <= case.tolerance
            detail = (
                f"difference {difference:.1e} (tolerance {case.tolerance:g}); {seconds:.1f} s, "
                f"against {cpu_seconds:.1f} s on the CPU"
            )
        except Exception:
            is_passing, detail = False, traceback.format_exc(-4)
        failure_count += not is_passing
        print(f"{'ok' if is_passing else 'FAILED'}  {case.name}: {detail}", flush=True)
    return failure_count


def _time_peers(files: InputFiles, size_divisor: int) -> int:
    """Time the second of two calls, since kernels are selected and loaded on first use."""
    failure_count = 0
    for comparison in iter_comparisons(files, size_divisor):
        try:
            seconds = [_time_call(comparison.run_cinevox)[1] for _ in range(2)][-1]
            if comparison.peer_name.startswith("himalaya") and not find_spec("himalaya"):
                detail = f"{seconds:.2f} s; himalaya is not installed"
            else:
                peer_seconds = [_time_call(comparison.run_peer)[1] for _ in range(2)][-1]
                detail = (
                    f"{seconds:.2f} s, against {peer_seconds:.2f} s for {comparison.peer_name}: "
                    f"{peer_seconds / seconds:.1f}×"
                )
        except Exception:
            failure_count, detail = failure_count + 1, f"FAILED {traceback.format_exc(-4)}"
        print(f"{comparison.name}: {detail}", flush=True)
    return failure_count


def _time_call[R](function: Callable[[], R]) -> tuple[R, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start
