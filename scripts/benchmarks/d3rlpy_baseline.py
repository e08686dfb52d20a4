"""Time d3rlpy, in an environment of its own, on the same work as one of our learners."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness import ROWS

import jaxrl_offline as jo
from jaxrl_offline.settings import settings_of

VERSION = "2.8.1"


def torch_device(jax_platform: str) -> str:
    return "cuda:0" if jax_platform == "gpu" else "cpu:0"


def installed_python(venv: Path) -> Path:
    """Return the environment's interpreter, first creating it with d3rlpy if it does not exist."""
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", f"d3rlpy=={VERSION}"], check=True)
    return python


class Workers:
    """These processes run d3rlpy_worker.py. They sleep between jobs, and end with this one."""

    def __init__(self, python: Path, processes: int, cores: int, device: str) -> None:
        self._cores, self._device = cores, device
        line = [python, Path(__file__).with_name("d3rlpy_worker.py")]
        self._workers = [
            subprocess.Popen(line, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(processes)
        ]
        self.version = self._answers(self._workers)[0].strip()

    def rate(self, learner: jo.Learner, kind: str, processes: int, seconds: float, **more: Any) -> float:
        """Return the updates a second of `processes` workers together, which share the cores equally."""
        workers = self._workers[:processes]
        job = settings_of(learner) | {"name": learner.name, "kind": kind, "rows": ROWS, "seconds": seconds} | more
        job |= {"threads": self._cores // processes, "device": self._device}
        for message in (json.dumps(job), "go"):  # So that all are ready before any starts.
            for worker in workers:
                print(message, file=worker.stdin, flush=True)
            answers = self._answers(workers)
        return sum(map(float, answers))

    def _answers(self, workers: list[subprocess.Popen]) -> list[str]:
        answers = [worker.stdout.readline() for worker in workers]
        if not all(answers):
            sys.exit("d3rlpy failed.")
        return answers
