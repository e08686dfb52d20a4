"""A host joins a run by finding the coordinator, choosing where that listens, and choosing its own GPUs."""

import ipaddress
import logging
import os
import socket
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from jaxrl_offline.cli.options import option_group
from jaxrl_offline.errors import InputError

logger = logging.getLogger(__name__)

SILENT_HOST_SECONDS = 30
START_SECONDS = 300
BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"
ROUTES = Path("/proc/net/route")


_option = partial(Option, rich_help_panel="Several hosts")


@option_group
def with_host_options(
    distributed: Annotated[
        bool, _option("--distributed", help="Join the other hosts of a Slurm job or TPU pod.")
    ] = False,
    coordinator: Annotated[
        str | None, _option(metavar="HOST:PORT", help="Join hosts without a scheduler, at the first one's address.")
    ] = None,
    hosts: Annotated[int | None, _option(help="With --coordinator: how many hosts there are.")] = None,
    host_index: Annotated[int | None, _option(help="With --coordinator: which host this is, from 0.")] = None,
) -> None:
    """Join the other hosts if the user asks to. This must precede anything that could make JAX compute."""
    if distributed or (coordinator, hosts, host_index) != (None, None, None):
        join_hosts(coordinator, hosts, host_index)


def join_hosts(coordinator: str | None, hosts: int | None, host_index: int | None) -> None:
    """Start JAX's distributed runtime. With none of the three arguments, it asks the scheduler."""
    given = [value is not None for value in (coordinator, hosts, host_index)]
    if any(given) and not (all(given) and 0 <= (host_index or 0) < (hosts or 0)):
        raise InputError("--coordinator, --hosts and --host-index go together, and the index is below --hosts.")
    if coordinator is not None and not (":" in coordinator and coordinator.rpartition(":")[2].isdecimal()):
        raise InputError(f'--coordinator is "{coordinator}". Give the first host and a free port, as HOST:PORT.')
    import jax

    # `initialize` detects the same, but would then listen on every interface. Only this gives the address beforehand.
    from jax._src.clusters import ClusterEnv

    coordinator, hosts, host_index, gpus = ClusterEnv.auto_detect_unset_distributed_params(
        coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS"), hosts, host_index, None, None, START_SECONDS
    )
    if coordinator is None or hosts is None or host_index is None:
        raise InputError(
            "--distributed found no Slurm job or TPU pod. Under Slurm, start the command with srun. Otherwise pass "
            "--coordinator, --hosts and --host-index."
        )
    address = reachable_address(coordinator, one_machine=not any(given) and _slurm_count("STEP_NUM_NODES") == 1)
    bind_address = os.environ.get(BIND_VARIABLE) or address
    if host_index == 0:
        logger.info("Waiting for %d other host(s) at %s.", hosts - 1, bind_address)

    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    jax.config.update("jax_cpu_collectives_implementation", None)  # No program spans hosts, so it needs no ports.
    jax.distributed.initialize(
        address,
        hosts,
        host_index,
        local_device_ids=None if _has_its_gpus_to_itself() else gpus,
        cluster_detection_method="deactivate",
        initialization_timeout=START_SECONDS,
        coordinator_bind_address=bind_address,
        heartbeat_timeout_seconds=SILENT_HOST_SECONDS,
        shutdown_timeout_seconds=SILENT_HOST_SECONDS,
    )


def reachable_address(coordinator: str, one_machine: bool = False) -> str:
    """Return the coordinator's address in a form that works from every host.

    Debian and Ubuntu map a machine's own name to 127.0.1.1, where no other machine could reach it. Every process on
    the first machine therefore replaces that name with the machine's address on the network.
    """
    host, _, port = coordinator.rpartition(":")
    if one_machine or host.lower() == "localhost" or _as_ip(host) or not _is_loopback_here(host):
        return coordinator
    if chosen := os.environ.get(BIND_VARIABLE):
        ip = _as_ip(chosen.rpartition(":")[0])
        return coordinator if ip and ip.is_unspecified else chosen

    addresses = _network_addresses()
    if not addresses:
        return coordinator
    routed = _default_interfaces() if len(addresses) > 1 else set()
    likely = [ip for ip, interface in addresses.items() if len(addresses) == 1 or interface in routed]
    # The coordinator has no password, so a public address is never a guess.
    if len(likely) != 1 or ipaddress.ip_address(likely[0]).is_global:
        raise InputError(
            f'On this machine "{host}" is a loopback address, which other hosts cannot reach. Choose among its '
            f"addresses ({', '.join(addresses)}) with {BIND_VARIABLE}=ADDRESS:{port}. If all the processes are on this "
            "machine, choose 127.0.0.1."
        )
    return f"{likely[0]}:{port}"


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def _is_loopback_here(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except socket.gaierror:  # A scheduler may publish the name later, and JAX keeps trying.
        return False


def _network_addresses() -> dict[str, str]:
    """Return this machine's IPv4 addresses on working links, each with its interface."""
    import psutil

    working = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in working and entry.family == socket.AF_INET and not ipaddress.ip_address(entry.address).is_loopback
    }


def _default_interfaces() -> set[str]:
    routes = [line.split() for line in ROUTES.read_text().splitlines()[1:]] if ROUTES.exists() else []
    return {interface for interface, destination, *_ in routes if int(destination, 16) == 0}


def _slurm_count(name: str) -> int | None:
    return int(os.environ[f"SLURM_{name}"]) if f"SLURM_{name}" in os.environ else None


def _has_its_gpus_to_itself() -> bool:
    """Return whether this task should use every GPU that it can see.

    Otherwise JAX picks one by the task's number on its node, which suits only tasks that share the node's GPUs. It
    would leave a lone task with one of them, and a task that Slurm has given its own GPU with none.
    """
    tasks, visible = _slurm_count("NTASKS"), os.environ.get("CUDA_VISIBLE_DEVICES")
    alone = tasks is not None and tasks == _slurm_count("STEP_NUM_NODES")
    return alone or "JAX_LOCAL_DEVICE_IDS" in os.environ or (visible is not None and "," not in visible)
