#!/bin/bash
# sbatch --nodes 16 pipelines/cluster.sbatch cache
# sbatch --nodes 4 pipelines/cluster.sbatch train [RECIPE]
# Both resume after pre-emption or a lost node. docs/scaling.md explains each line.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=TERM@600
set -euo pipefail

recipe=${2:-pipelines/cluster.toml}
# Some releases of Slurm give a task one core unless srun itself asks for more.
each_node=(srun --cpus-per-task "$SLURM_CPUS_ON_NODE")

case "${1:-}" in
cache)
    # If a task fails, the others finish its units.
    "${each_node[@]}" --kill-on-bad-exit=0 cachepipe cache --recipe "$recipe"
    ;;
train)
    # torchrun would kill its workers 30 seconds after SIGTERM, in the middle of their checkpoint.
    export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600
    leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    "${each_node[@]}" --kill-on-bad-exit=1 \
        torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --rdzv-backend c10d --rdzv-endpoint "$leader:29500" \
        -m cachepipe train --recipe "$recipe"
    ;;
*)
    echo "Say cache or train." >&2
    exit 2
    ;;
esac
