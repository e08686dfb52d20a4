#!/bin/sh
# Train one run on several Slurm nodes. UNTESTED: it has not run on a cluster.
#   sbatch scripts/launch_slurm.sh CONFIG --data DATA --out RUN
# Start it with jaxrl-offline on the PATH, and with DATA and RUN on a file system that the nodes share.
# JAX gives each task one GPU, so ask for as many tasks as GPUs.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -eu

srun --kill-on-bad-exit=1 jaxrl-offline train --distributed "$@"
