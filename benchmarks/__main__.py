"""Run each benchmark in a separate process. Usage: python -m benchmarks [NAME ...]"""

import os
import subprocess
import sys

from cinevox_workers.runtime.compute_process import MALLOC_ENVIRONMENT

BENCHMARK_NAMES = (
    "likelihood_maps",
    *("extraction", "training", "pca", "ridge", "banded", "study", "precision", "scale"),
    *("randomized_pca", "actions", "windows", "maps", "c3d", "alignment", "inputs", "interfaces"),
    *("imports", "installation", "significance", "copies", "cross_validation", "outer_folds"),
    *("partition", "hcp", "gateway", "write_lock", "faults", "decoding", "motion", "audio"),
    *(
        "image_models",
        "temporal_models",
        "whole_brain_alignment",
        "fixed_windows",
        "demo",
        "feature_spaces",
        "page_maps",
        "prf",
        "hcp_tuning",
        "experiments",
    ),
)

# OPENBLAS_* variables can select slower kernels than the default.
environment = {
    name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")
}
# The peers run with the same allocator settings as Cinevox's workers.
environment |= MALLOC_ENVIRONMENT
for name in sys.argv[1:] or BENCHMARK_NAMES:
    print(f"== {name}", flush=True)
    subprocess.run([sys.executable, "-u", "-m", f"benchmarks.{name}"], env=environment, check=True)
