#!/bin/sh
# Run the tests that matter on an accelerator: the learners' contract, resuming, export, and agreement with the CPU.
# It needs no network, the checkout need not be installed, and it stops after 8 minutes. PYTHON chooses the
# interpreter, and further arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}

export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
# Several processes share the GPU, and JAX would give the first of them three quarters of its memory.
export XLA_PYTHON_CLIENT_PREALLOCATE=false

"$python" -c 'import jax; print("jax", jax.__version__, "on", jax.devices()[0].device_kind)'
exec timeout 470 "$python" -m pytest -m device --numprocesses auto --maxprocesses 6 --dist load "$@"
