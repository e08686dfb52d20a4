"""From a tested gain to a verdict in plain words."""

from scipy.special import ndtri

from jaxrl_offline.ope import rules
from jaxrl_offline.ope.intervals import TAIL
from jaxrl_offline.ope.results import Estimate, Overlap

POWER = 0.8
MAX_GROWTH = 1000


def verdict_on(gain: Estimate, overlap: Overlap, episodes: int) -> tuple[str, str, int | None]:
    """The verdict, its reason, and how many episodes in place of the log's `episodes` would settle it."""
    if gain.value is None or gain.low is None or gain.high is None:
        reason = f"The test episodes cannot tell what the candidate is worth. {gain.refused}"
        too_few = 0 < (ess := overlap.marginal_ess or 0) < rules.MIN_ESS
        if (overlap.unsupported_share or 0) > rules.MAX_UNSUPPORTED or not too_few:
            return "inconclusive", reason, None
        return _inconclusive(reason, 2 * rules.MIN_ESS / ess, episodes)

    measured = f"On untouched episodes the candidate's gain is {gain.value:+.3g} ({gain.low:+.3g} to {gain.high:+.3g})"
    if gain.low > 0:
        return "better", f"{measured}, so it beats the logging policy.", None
    if gain.high <= 0:
        return "not_better", f"{measured}, so it does not beat the logging policy. Another policy still might.", None
    margin = (gain.high - gain.low) / 2 * (1 + ndtri(POWER) / ndtri(1 - TAIL))
    growth = (margin / max(abs(gain.value), margin / MAX_GROWTH)) ** 2
    return _inconclusive(f"{measured}, which could be chance.", growth, episodes)


def _inconclusive(reason: str, growth: float, episodes: int) -> tuple[str, str, int | None]:
    if growth > MAX_GROWTH:
        return "inconclusive", f"{reason} Even {MAX_GROWTH:,} times the episodes might not settle it.", None
    needed = int(float(f"{growth * episodes:.2g}"))
    return "inconclusive", f"{reason} A log of roughly {needed:,} episodes might settle it.", needed
