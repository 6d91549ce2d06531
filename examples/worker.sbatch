#!/bin/bash
# Adds one GPU worker per array task to a running deployment. Not tested on a Slurm cluster.
#
#     sbatch --array=1-4 examples/worker.sbatch ~/cinevox.env
#
# The file sets CINEVOX_DATABASE_URL, CINEVOX_STORE_URL and CINEVOX_BROKER_URL, as NAME='value'
# lines. For nodes with no internet access, it also sets HF_HOME and HF_HUB_OFFLINE=1.
# `cinevox` must be on the PATH of the shell that runs sbatch.

#SBATCH --job-name=cinevox-worker
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=12:00:00
# SIGTERM two minutes before the time limit: the worker saves a checkpoint and requeues its job.
#SBATCH --signal=B:TERM@120

set -euo pipefail
set -a
source "${1:?Usage: sbatch worker.sbatch ENVIRONMENT_FILE}"

# Temporary files and copies of S3 objects, on the node's own disk.
CINEVOX_DATA=${CINEVOX_DATA:-${TMPDIR:-/tmp}/cinevox-$USER}
# Preemption and scancel allow only Slurm's KillWait, which is 30 s by default.
CINEVOX_SHUTDOWN_SECONDS=${CINEVOX_SHUTDOWN_SECONDS:-20}

# `exec` makes the worker the batch process, to which `--signal=B:` is sent.
exec cinevox worker --exit-when-idle
