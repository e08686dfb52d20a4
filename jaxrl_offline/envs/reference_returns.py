"""D4RL's normalised score: 0 for its random policy, and 100 for its expert (Fu and others, 2020)."""

import re

EPISODE_STEPS = 1000
RANDOM_AND_EXPERT = {
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}


def normalized_score(env_id: str, horizon: int, mean_return: float) -> float | None:
    """None unless D4RL has reference returns for the task at this horizon."""
    references = RANDOM_AND_EXPERT.get(re.sub(r"-v\d+$", "", env_id))
    if references is None or horizon != EPISODE_STEPS:
        return None
    random, expert = references
    return 100 * (mean_return - random) / (expert - random)
