"""Count how often the 95% bootstrap intervals of `compare` hold the truth, when scores are Gaussian."""

import argparse
import itertools

import numpy as np
from scipy.stats import norm

from jaxrl_offline.comparison.bootstrap import interquartile_mean, probability_of_improvement

GAP = 0.5
"""How far the second method is behind the first, in standard deviations between seeds."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    studies, rng = parser.parse_args().studies, np.random.default_rng(0)
    print("| Tasks | Seeds | IQM | Probability of improvement |\n|---|---|---|---|")
    for tasks, seeds in itertools.product((1, 3), (3, 4, 10)):
        means = np.arange(tasks)[:, None] - (tasks - 1) / 2  # Symmetric about 0, so the true IQM is 0.
        held = []
        for first, second in means + rng.normal(size=(studies, 2, tasks, seeds)):
            iqm, chance = interquartile_mean(first), probability_of_improvement(first, second - GAP)
            held.append([iqm.low <= 0 <= iqm.high, chance.low <= norm.cdf(GAP / np.sqrt(2)) <= chance.high])
        print("| {} | {} | {:.0%} | {:.0%} |".format(tasks, seeds, *np.mean(held, axis=0)))


if __name__ == "__main__":
    main()
