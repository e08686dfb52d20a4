"""Print what XLA's H100 compiler makes of each learner at its default sizes. These are counts, and not timings."""

import argparse

import h100
import jax
from workloads import workload

import jaxrl_offline as jo
from jaxrl_offline.trials.footprint import bytes_per_trial, compiled_programs
from jaxrl_offline.trials.placement import Placement
from jaxrl_offline.trials.sweep import Sweep

LEARNERS = {**jo.LEARNERS, "fqe": jo.FQE}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learners", nargs="*", metavar="LEARNER", help=f"by default all: {', '.join(LEARNERS)}")
    parser.add_argument("--seeds", type=int, default=64)
    parser.add_argument("--bfloat16", action="store_true", help="for the learners that offer it")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    seeds, placement = options.seeds, Placement.for_trials(options.seeds, h100.devices())

    print(f"jax {jax.__version__}, compiled for an {h100.devices()[0].device_kind} with {seeds} seeds\n")
    print(f"| Learner | Actions | Kernels an update | MB moved a seed-update | MB of memory a trial |\n{'|---' * 5}|")
    for name in options.learners or LEARNERS:
        for kind in LEARNERS[name].action_kinds:
            work = workload(name, kind)
            learner = work.learner
            if options.bfloat16 and hasattr(learner, "bfloat16"):
                learner = learner.replace(bfloat16=True)
            trials = Sweep([[learner]], list(range(seeds))).stacked(0, work.stacked_inputs(seeds))
            arguments = (trials, work.log, placement, learner.chunk_steps)
            chunk = h100.Program(compiled_programs(*arguments)["chunk"])
            kernels, moved = chunk.work_of(chunk.step_loop(learner.chunk_steps))
            figures = f"{kernels:,.0f} | {moved / seeds / 1e6:,.1f} | {bytes_per_trial(*arguments) / 1e6:,.2f}"
            print(f"| `{name}` | {kind} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
