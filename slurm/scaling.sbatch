#!/bin/bash
# Weak scaling: the same tokens a rank on 1, 2, 4, ... ranks, up to the whole allocation, filling
# one node before the next. Writes $RESULTS/ranks-N.json. Arguments go to `moempi bench`.
#
#   PRESET=deepseek TOKENS=4096 sbatch --nodes=8 slurm/scaling.sbatch
#SBATCH --job-name=moempi-scaling
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -eo pipefail
source slurm/site.sh

results=${RESULTS:-scaling-$SLURM_JOB_ID}
mkdir -p "$results"
per_node=$SLURM_NTASKS_PER_NODE
total=$((SLURM_JOB_NUM_NODES * per_node))

for ((power = 1; power < 2 * total; power *= 2)); do
    ranks=$((power < total ? power : total))
    nodes=$(((ranks + per_node - 1) / per_node))
    launch --gpu-bind=none --nodes=$nodes --ntasks=$ranks python -m moempi bench --device gpu \
        --preset "${PRESET:-deepseek}" --tokens "${TOKENS:-4096}" --json "$@" \
        >"$results/ranks-$ranks.json"
    echo "wrote $results/ranks-$ranks.json"
done
