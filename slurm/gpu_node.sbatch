#!/bin/bash
# The layer on one node, with a rank for each GPU. Arguments go to `moempi run`.
#SBATCH --job-name=moempi-gpu-node
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=00:10:00
set -eo pipefail
source slurm/site.sh

# Each rank sees all of the node's GPUs and picks its own, which keeps GPU-to-GPU copies possible.
launch --gpu-bind=none python -m moempi run --device gpu "$@"
