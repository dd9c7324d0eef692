# shellcheck shell=bash
# Everything that differs from one cluster to the next. Edit it, then, in the checkout's root:
#
#   source slurm/site.sh && sbatch slurm/gpu_node.sbatch
#
# The batch scripts source this file too.

# Who pays, and where the job runs. sbatch reads these.
# export SBATCH_ACCOUNT=my-project SBATCH_PARTITION=gpu

# The site's MPI.
# module load openmpi

# The virtual environment that has moempi.
export PATH=${MOEMPI_VENV:-$PWD/.venv}/bin:$PATH

# How srun introduces the ranks to each other. `srun --mpi=list` shows the site's choices.
# MPI_PLUGIN=pmix
if [[ -z ${MPI_PLUGIN:-} ]]; then
    case $(python -m mpi4py --mpi-lib-version) in
    *"Open MPI"*) MPI_PLUGIN=pmix ;;
    *CRAY*) MPI_PLUGIN=cray_shasta ;;
    *) MPI_PLUGIN=pmi2 ;;
    esac
fi

# Compiled kernels. Worth moving if the home file system is slow, or read-only inside jobs.
# export NUMBA_CACHE_DIR=$SCRATCH/moempi/numba CUPY_CACHE_DIR=$SCRATCH/moempi/cupy

# launch [srun options] COMMAND...: one rank for each task. A failed rank ends them all.
# --cpus-per-task is repeated because SLURM 22.05's srun does not inherit it from sbatch.
launch() {
    srun --mpi="$MPI_PLUGIN" --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@"
}

# gpu if the job has been given any, and otherwise cpu.
allocated_device() { if ((${SLURM_GPUS_ON_NODE:-0})); then echo gpu; else echo cpu; fi; }
