#!/bin/bash
# Weak scaling: the same tokens a rank on 1, 2, 4, ... ranks, up to the whole allocation, filling
# one node before the next. Writes $RESULTS/ranks-N.json. Arguments go to `moempi bench`.
#
#   sbatch slurm/scaling.sbatch                                                      # on CPUs
#   PRESET=deepseek TOKENS=4096 sbatch --nodes=8 --gpus-per-node=4 slurm/scaling.sbatch
#SBATCH --job-name=moempi-scaling
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:30:00
set -eo pipefail
source slurm/site.sh
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

results=${RESULTS:-scaling-$SLURM_JOB_ID}
mkdir -p "$results"
per_node=$SLURM_NTASKS_PER_NODE
total=$((SLURM_JOB_NUM_NODES * per_node))

for ((power = 1; power < 2 * total; power *= 2)); do
    ranks=$((power < total ? power : total))
    nodes=$(((ranks + per_node - 1) / per_node))
    launch --gpu-bind=none --nodes=$nodes --ntasks=$ranks python -m moempi bench \
        --device "$(allocated_device)" --preset "${PRESET:-deepseek}" --tokens "${TOKENS:-4096}" \
        --json "$@" >"$results/ranks-$ranks.json"
    echo "wrote $results/ranks-$ranks.json"
done
