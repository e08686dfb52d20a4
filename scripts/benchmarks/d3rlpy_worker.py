"""d3rlpy's side of the speed benchmarks, run in d3rlpy's own environment. Each job is a line of JSON."""

import json
import os
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import d3rlpy
import torch
from d3rlpy import algos
from d3rlpy.models import VectorEncoderFactory
from harness import hopper_sized_arrays


def config_for(job: dict) -> d3rlpy.base.LearnableConfig:
    """Return d3rlpy's config with the same networks, and the same work in each update, as our learner."""
    encoder, batch = VectorEncoderFactory(job["hidden"]), {"batch_size": job["batch_size"]}
    single = batch | {"encoder_factory": encoder}
    both = batch | {"actor_encoder_factory": encoder, "critic_encoder_factory": encoder}
    match job["name"], job["kind"]:
        case "bc", "continuous":
            return algos.BCConfig(**single)
        case "bc", "discrete":
            return algos.DiscreteBCConfig(**single)
        case "bcq", _:
            imitator = VectorEncoderFactory(job["vae_hidden"] or job["hidden"])
            return algos.BCQConfig(**both, imitator_encoder_factory=imitator, n_action_samples=job["target_candidates"])
        case "discrete_bcq", _:
            return algos.DiscreteBCQConfig(**single, share_encoder=False)
        case "cql", "continuous":
            return algos.CQLConfig(**both, n_action_samples=job["penalty_samples"], alpha_learning_rate=0)
        case "cql", "discrete":
            return algos.DiscreteCQLConfig(**single)
        case "ddpg", _:
            return algos.DDPGConfig(**both)
        case "dqn", "discrete":
            return algos.DQNConfig(**single)
        case "fqi", _:
            return algos.NFQConfig(**single)
        case "iql", _:
            return algos.IQLConfig(**both, value_encoder_factory=encoder)
        case "td3_bc", _:
            return algos.TD3PlusBCConfig(**both)
    raise ValueError(f"d3rlpy has no {job['kind']} {job['name']}")


def updater_for(job: dict):
    arrays = hopper_sized_arrays(job["rows"], job["kind"])
    del arrays["next_observations"]
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    learner = config_for(job).create(device=job["device"])
    learner.build_with_dataset(dataset)
    if fqe := job.get("fqe"):
        config = d3rlpy.ope.FQEConfig(encoder_factory=VectorEncoderFactory(fqe["hidden"]), batch_size=fqe["batch_size"])
        learner = d3rlpy.ope.FQE(learner, config, device=job["device"])
        learner.build_with_dataset(dataset)
    # The core of `fit`, without its logging.
    return lambda: learner.update(dataset.sample_transition_batch(learner.batch_size))


answers = sys.stdout
print(d3rlpy.__version__, flush=True)
with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
    while line := sys.stdin.readline():
        job = json.loads(line)
        torch.set_num_threads(job["threads"])
        update = updater_for(job)
        for _ in range(5):
            update()
        print("ready", file=answers, flush=True)
        sys.stdin.readline()

        start, updates = time.perf_counter(), 0
        while time.perf_counter() - start < job["seconds"]:
            update()
            updates += 1
        print(updates / (time.perf_counter() - start), file=answers, flush=True)
