"""How often `confounding` fires at level 0.05, over 200 fresh logs a case."""

from causal_curves import log_seed

import jaxrl_offline as jo

LOGS = 200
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
    print("| Task | Expert | Offline / online | Online policy | Fired |\n|---|---|---|---|---|")
    for name, expert, offline, online, planned in CASES:
        task = jo.TASKS[name]
        policy, fired = jo.plan(task.model(), task.time_limit) if planned else None, 0
        for seed in range(LOGS):
            log = [
                task.sample(offline, expert, seed=log_seed(seed, 0)),
                task.sample(online, policy, epsilon=0.5, seed=log_seed(seed, 1)),
            ]
            fired += jo.confounding(log, seed=seed).verdict == "confounded"
        agent = "half planned" if planned else "uniform"
        print(f"| {name} | {expert} | {offline} / {online} | {agent} | {fired / LOGS:.1%} |", flush=True)


if __name__ == "__main__":
    main()
