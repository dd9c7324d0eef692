#!/bin/bash
# The tests on the site's MPI and GPUs. Needs the `test` extra. Arguments go to pytest.
#SBATCH --job-name=moempi-tests
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
set -eo pipefail
source slurm/site.sh
export OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

# First one rank's tests, less those that start an mpiexec of their own. Then the `mpi` tests.
launch --gpu-bind=none --nodes=1 --ntasks=1 python -m pytest -m "not job" "$@"
launch --gpu-bind=none python -m pytest "$@"
