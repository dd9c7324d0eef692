#!/bin/bash
# The layer on several nodes, with a rank for each GPU. Arguments go to `moempi run`.
#SBATCH --job-name=moempi-gpu-nodes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=00:15:00
set -eo pipefail
source slurm/site.sh

# The doctor shows the GPUs and the transport, and stops the job if an exchange does not work.
launch --gpu-bind=none python -m moempi doctor
launch --gpu-bind=none python -m moempi run --device gpu "$@"
