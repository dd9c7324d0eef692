#!/bin/bash
# The tests on the site's MPI. Needs the `test` extra. Arguments go to pytest.
#
#   sbatch slurm/tests.sbatch                      # on CPUs
#   sbatch --gpus-per-node=2 slurm/tests.sbatch    # the `gpu` tests too
#SBATCH --job-name=moempi-tests
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=01:00:00
set -eo pipefail
source slurm/site.sh
export OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

# The `gpu` tests would only skip if the job's GPUs could not be used. The doctor fails.
launch --gpu-bind=none python -m moempi doctor --device "$(allocated_device)"
# First one rank's tests, less those that start an mpiexec of their own. Then the `mpi` tests.
launch --gpu-bind=none --nodes=1 --ntasks=1 python -m pytest -m "not job" "$@"
launch --gpu-bind=none python -m pytest "$@"
