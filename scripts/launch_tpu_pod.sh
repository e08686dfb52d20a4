#!/usr/bin/env bash
# Train one run on every worker of a TPU pod. UNTESTED: it has not run on one.
# Each worker needs the package with the extra tpu, and DATA and RUN at the same paths on a shared mount, such as NFS.
set -eu

if [ $# -lt 3 ]; then
    echo "Usage: $0 TPU_NAME ZONE [options of train]..." >&2
    exit 2
fi
name=$1 zone=$2
shift 2

gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker all \
    --command "python3 -m jaxrl_offline train --distributed $(printf '%q ' "$@")"
