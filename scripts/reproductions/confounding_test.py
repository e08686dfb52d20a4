"""Count how often `confounding` fires at level 0.05, over many fresh logs of each case."""

import argparse

import jaxrl_offline as jo

# The task, its expert, offline and online episodes, and whether the online agent follows the best plan half the time.
CASES = [
    *(("door", expert, 512, 128, False) for expert in ("random", "perfect_good", "perfect_bad", "noisy_good")),
    ("tiger-10", "random", 1500, 50, True),
    ("tiger-10", "noisy_good", 1500, 50, True),
    ("tiger-50", "random", 512, 32, True),
    ("tiger-50", "noisy_good", 512, 32, True),
    ("hidden-treasures", "expert", 512, 128, False),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=sorted({case[0] for case in CASES}), help="default: all")
    parser.add_argument("--logs", type=int, default=200, help="of each case")
    options = parser.parse_args()

    print("| Task | Expert | Offline / online | Online policy | Fired |\n|---|---|---|---|---|")
    for name, expert, offline, online, planned in CASES:
        if options.tasks and name not in options.tasks:
            continue
        task = jo.TASKS[name]
        policy, fired = jo.plan(task.model(), task.time_limit) if planned else None, 0
        for seed in range(options.logs):
            log = [
                task.sample(offline, expert, seed=1000 * seed),
                task.sample(online, policy, epsilon=0.5, seed=1000 * seed + 1),
            ]
            fired += jo.confounding(log, seed=seed).verdict == "confounded"
        agent = "half planned" if planned else "uniform"
        print(f"| {name} | {expert} | {offline} / {online} | {agent} | {fired / options.logs:.1%} |", flush=True)


if __name__ == "__main__":
    main()
