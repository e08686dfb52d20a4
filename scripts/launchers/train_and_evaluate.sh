#!/bin/sh
# Train from a config, then evaluate the run on the same data. Repeat it to resume either stage, so it suits a
# scheduler that requeues jobs.
set -eu

if [ $# -lt 3 ]; then
    echo "Usage: $0 CONFIG DATA OUT [options of train]..." >&2
    exit 2
fi
config=$1 data=$2 out=${3%/}
shift 3

# A scheduler signals this script, but the command is what must save a checkpoint.
forwarding_signals() {
    "$@" &
    trap 'kill -TERM $!; wait $!; exit 1' TERM INT
    wait $!
}

forwarding_signals jaxrl-offline train "$config" --data "$data" --out "$out" "$@"
forwarding_signals jaxrl-offline evaluate "$out" --data "$data" --out "$out-evaluation"
