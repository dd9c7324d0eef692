#!/bin/bash
# The layer on CPU nodes. Arguments go to `moempi run`.
#SBATCH --job-name=moempi-cpu-nodes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=00:10:00
set -eo pipefail
source slurm/site.sh

# Sets the threads of moempi's kernels and of the experts' BLAS, even where tasks are not pinned.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
launch python -m moempi run --device cpu "$@"
