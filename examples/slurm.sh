#!/bin/bash
# One worker for each task, and the controller on the first node. From the checkout: sbatch examples/slurm.sh
# For GPUs, add --gpus-per-node with one task for each GPU, and give the script --device cuda.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
#SBATCH --no-kill
set -euo pipefail

# srun hands the environment to the workers, so the token is in no command line and no file.
ONEMESH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export ONEMESH_TOKEN
port=$((20000 + SLURM_JOB_ID % 10000))

# With these three options, and --no-kill for the job itself, the other workers go on when one of them, or a node, is lost.
srun --kill-on-bad-exit=0 --wait=0 --no-kill --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    onemesh worker "$(hostname):$port" --wait 300 &

python -u examples/resume.py --listen "0.0.0.0:$port" --workers "$SLURM_NTASKS" --checkpoint "$SLURM_SUBMIT_DIR/checkpoint"
wait
