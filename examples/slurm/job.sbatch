#!/bin/bash
# Runs a job on several nodes, for as many allocations as it takes.
#
# usage: sbatch examples/slurm/job.sbatch --config run.json [--set KEY=VALUE]...
#
# One coordinator on each node takes all of its GPUs. Five minutes before the time limit Slurm sends
# them SIGTERM: they write a checkpoint and exit with 143, and the same command later resumes.
#SBATCH --job-name=baton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpu-bind=none coordinator "$@"
status=$?
if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
