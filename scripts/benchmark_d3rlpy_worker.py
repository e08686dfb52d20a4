"""d3rlpy's side of the speed benchmarks, run in d3rlpy's own environment. Its argument is the job as JSON."""

import json
import sys
import time
from contextlib import redirect_stdout

import d3rlpy
import torch
from synthetic_log import hopper_sized_arrays

job = json.loads(sys.argv[1])
torch.set_num_threads(job["threads"])
assert d3rlpy.__version__ == job["version"], f"found d3rlpy {d3rlpy.__version__}"

with redirect_stdout(sys.stderr):
    arrays = hopper_sized_arrays(job["rows"])
    del arrays["next_observations"]
    dataset = d3rlpy.dataset.MDPDataset(**arrays)
    learner = d3rlpy.algos.BCQConfig(
        actor_encoder_factory=d3rlpy.models.VectorEncoderFactory(job["hidden"]),
        critic_encoder_factory=d3rlpy.models.VectorEncoderFactory(job["hidden"]),
        imitator_encoder_factory=d3rlpy.models.VectorEncoderFactory(job["vae_hidden"]),
        batch_size=job["batch_size"],
        n_action_samples=job["target_candidates"],
    ).create(device=job["device"])
    learner.build_with_dataset(dataset)
    if fqe := job.get("fqe"):
        encoder = d3rlpy.models.VectorEncoderFactory(fqe["hidden"])
        config = d3rlpy.ope.FQEConfig(encoder_factory=encoder, batch_size=fqe["batch_size"])
        learner = d3rlpy.ope.FQE(learner, config, device=job["device"])
        learner.build_with_dataset(dataset)


def update() -> None:
    """The core of `fit`, without its logging."""
    learner.update(dataset.sample_transition_batch(learner.batch_size))


for _ in range(10):
    update()
print("ready", flush=True)
sys.stdin.readline()  # Parallel workers start together.

start, updates = time.perf_counter(), 0
while time.perf_counter() - start < job["seconds"]:
    update()
    updates += 1
print(updates / (time.perf_counter() - start))
