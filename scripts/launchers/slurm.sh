#!/bin/sh
# Train one run on several Slurm nodes, and requeue the job at each time limit until the run is done.
#   sbatch scripts/launchers/slurm.sh CONFIG --data DATA --out RUN
# Start it with jaxrl-offline on the PATH, and with DATA and RUN on a file system that the nodes share. Options before
# the script's name replace those below. One task on each node uses all of its GPUs, and reads the log only once.
# It has been tested with stand-ins for Slurm's commands, and not on a cluster.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Five minutes before the limit, Slurm signals this script. scancel passes SIGTERM to the tasks, which then save a
# checkpoint. Sent to srun itself, it would kill them at once.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# In the background, as the shell runs no trap during a command. Some versions of srun do not inherit the cores.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" jaxrl-offline train --distributed "$@" &
tasks=$!
wait "$tasks"
status=$?

if "$out_of_time"; then
    wait "$tasks"  # The signal cut the first wait short.
    status=$?
    # --requeue only allows this. Slurm does it unasked after a preemption or a node's failure, but not at the limit.
    [ "$status" -eq 0 ] || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
