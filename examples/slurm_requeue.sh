#!/bin/bash
# Runs a command with srun, and requeues the job when it stalls:
#     sbatch --nodes 4 --ntasks-per-node 8 slurm_requeue.sh python train.py
# The command should resume from its last checkpoint. It is this script that ends the job, and not initwatch.
#SBATCH --requeue
#SBATCH --open-mode=append

export MOST_REQUEUES=${MOST_REQUEUES:-3}
export STALL_REPORT=stall-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.json

# A failure is left alone, since it would most likely come again.
# shellcheck disable=SC2016
on_stall='cat > "$STALL_REPORT"
if grep -q "\"state\": \"stalled\"" "$STALL_REPORT" && [ "${SLURM_RESTART_COUNT:-0}" -lt "$MOST_REQUEUES" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi'

exec initwatch run --listen 'tcp://*:0' --report-dir "report-$SLURM_JOB_ID" --on-stall "$on_stall" -- srun "$@"
