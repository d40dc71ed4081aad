#!/bin/bash
# sbatch --nodes 16 pipelines/cluster.sbatch cache
# sbatch --nodes 4 pipelines/cluster.sbatch train
# Both resume after pre-emption. Slurm's SIGTERM makes training write a checkpoint, if KillWait leaves it the time.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --requeue
set -euo pipefail

case "${1:-}" in
cache)
    srun cachepipe cache --recipe pipelines/cluster.toml
    ;;
train)
    leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint "$leader:29500" \
        -m cachepipe train --recipe pipelines/cluster.toml
    ;;
*)
    echo "Say cache or train." >&2
    exit 2
    ;;
esac
