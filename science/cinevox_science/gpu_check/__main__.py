"""Compare the GPU's results with the CPU's, and time the GPU beside plain PyTorch and himalaya.

Weights are random and films are generated. The exit status is 0 only if a GPU passed every case.
"""

import argparse
import sys

from cinevox_science.compute.device import get_device, get_device_name
from cinevox_science.errors import DeviceError


def main() -> None:
    parser = argparse.ArgumentParser("python -m cinevox_science.gpu_check", description=__doc__)
    parser.add_argument(
        "--small", action="store_true", help="time small inputs, and run even without a GPU"
    )
    is_small = parser.parse_args().small
    try:
        has_gpu = get_device().type == "cuda"
    except DeviceError as error:
        sys.exit(str(error))
    if has_gpu or is_small:
        from cinevox_science.gpu_check.runner import run_check

        print(f"Checking {get_device_name()} against the CPU.", flush=True)
        if failure_count := run_check(is_small):
            sys.exit(f"{failure_count} cases failed.")
    if not has_gpu:
        sys.exit("No GPU was found, so the CUDA path was not checked.")


if __name__ == "__main__":
    main()
