"""The time of `cinevox demo`, and its recovery of the planted values. Data are simulated.

Usage: python -m benchmarks.demo [SEED]. The command's seed is 0.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measurement import measure_resources
from cinevox.cli.output import print_table
from cinevox.demo import recovery
from cinevox.demo.study import write_demo_study
from cinevox.study.running import run_study

if __name__ == "__main__":
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 1
    with TemporaryDirectory() as name, measure_resources() as usage:
        study_path = write_demo_study(Path(name, "study"), seed)
        results = run_study(study_path, Path(name), show_progress=False).results
    print_table(recovery.COLUMNS, recovery.build_rows(results))
    print(f"seed {seed}: {usage.seconds:.0f} s; {sum(os.times()[:4]):.0f} CPU-seconds")
