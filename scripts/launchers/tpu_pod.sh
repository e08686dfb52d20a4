#!/usr/bin/env bash
# Train one run on every worker of a TPU pod. It has been tested with a stand-in for gcloud, and not on a pod.
# DATA and RUN must have the same paths on every worker, on a shared mount such as NFS.
#
# The stock image's python3 is 3.10, which is too old. So each worker needs an environment of its own, such as:
#   pip install uv && python3 -m uv venv --python 3.12 .venv && python3 -m uv pip install 'CHECKOUT[tpu]'
# TPU_PYTHON names its interpreter, by default .venv/bin/python in the worker's home folder.
set -eu

if [ $# -lt 3 ]; then
    echo "Usage: $0 TPU_NAME ZONE [options of train]..." >&2
    exit 2
fi
name=$1 zone=$2
shift 2

gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker all \
    --command "$(printf '%q ' "${TPU_PYTHON:-.venv/bin/python}" -m jaxrl_offline train --distributed "$@")"
