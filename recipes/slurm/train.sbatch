#!/usr/bin/env bash
# Checks a recipe across machines, and trains if the check passes:
#   sbatch recipes/slurm/train.sbatch llama-3.1-70b-full-128k --dataset /data/books
# It saves and exits 40 minutes before the time limit. Submit it again to resume.
#SBATCH --job-name=longctx
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
for command in check train; do
    # Some versions of Slurm give a step one CPU unless srun itself asks for the job's.
    srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-1}}" \
        torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
        --rdzv-backend c10d --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID-$command" \
        -m -- longctx "$command" --max_runtime 84000 "$@"
done
