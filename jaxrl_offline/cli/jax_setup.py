"""What the command line sets before JAX starts. The Python API sets none of it."""

import os
import sys

from platformdirs import user_cache_dir

from jaxrl_offline.errors import InputError

CACHE_BYTES = 250 * 10**6
SILENT_HOST_SECONDS = 30


def use_every_core() -> None:
    """One JAX device per core trains small networks far faster than one device with many threads."""
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(cores))


def keep_compiled_programs() -> None:
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = user_cache_dir("jaxrl-offline")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def join_hosts(coordinator: str | None, hosts: int | None, host_index: int | None) -> None:
    """With none of the three, JAX asks the scheduler."""
    given = [value is not None for value in (coordinator, hosts, host_index)]
    if any(given) and not (all(given) and 0 <= (host_index or 0) < (hosts or 0)):
        raise InputError("--coordinator, --hosts and --host-index go together, and the index is below --hosts.")
    if coordinator is not None and not (":" in coordinator and coordinator.rpartition(":")[2].isdecimal()):
        raise InputError(f'--coordinator is "{coordinator}". Give the first host and a free port, as HOST:PORT.')
    import jax

    # JAX's transport greets on the process's standard output, which must hold only the result.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host_index,
            coordinator_bind_address=coordinator,  # JAX would listen on every interface.
            heartbeat_timeout_seconds=SILENT_HOST_SECONDS,
            shutdown_timeout_seconds=SILENT_HOST_SECONDS,
        )
    except ValueError:
        raise InputError(
            "--distributed found no Slurm job or TPU pod. Pass --coordinator, --hosts and --host-index instead."
        ) from None
