"""Finds about the largest rate at which a noisy measurement stays within a limit, in few measurements."""

import math
import statistics
from collections.abc import Callable

# The rates that may be measured. The answer is interpolated between two neighbours.
RATES = (*(digits / 10**k for k in (6, 5, 4, 3) for digits in (10, 15, 20, 30, 50, 70)), 0.1, 0.15, 0.2, 0.3)
RATES += (0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

MOST_DRAWS = 24
_CHECKING_DRAWS = 8  # of those, for checking a low answer at a higher rate

# Up to this rate, blocks seldom meet, so the mean rise is about in proportion to the rate.
_LOW_RATE = 0.05

# A rate is measured well enough once it has this many draws, and a standard error under this share of the
# limit.
_FEWEST_DRAWS, _PRECISION = 4, 0.03


def largest_rate(rise_at: Callable[[float], float], limit: float, known: dict[float, list[float]]) -> float:
    """About the largest rate at which the mean of `rise_at` is `limit` at most, or 0 if there is none.

    It bisects `RATES` with two draws at each, and spends the other draws on the two rates that enclose the
    limit. If those show that an early step went the wrong way, the pair moves.

    Args:
        rise_at: makes one draw at a rate. Its mean grows with the rate, and it may be infinite.
        limit: a positive number.
        known: draws that were made already. Those at other rates than `RATES` are not used.
    """
    rises = {rate: list(known.get(rate, ())) for rate in RATES}
    for left in range(MOST_DRAWS, 0, -2):
        within, beyond = _enclosing(rises, limit)
        if left == _CHECKING_DRAWS and beyond < _LOW_RATE / 2:
            break
        if untried := [rate for rate in RATES if within < rate < beyond]:
            rate = untried[len(untried) // 2]
        elif unsure := [rate for rate in (within, beyond) if rate in rises and _unsure(rises[rate], limit)]:
            rate = min(unsure, key=lambda rate: len(rises[rate]))
        else:
            break
        rises[rate] += [rise_at(rate), rise_at(rate)]

    within, beyond = _enclosing(rises, limit)
    if within not in rises or beyond not in rises:
        return within
    low, high = _cautious_mean(rises[within]), _cautious_mean(rises[beyond])
    rate = within + (beyond - within) * (limit - low) / (high - low)
    if left == _CHECKING_DRAWS and beyond < _LOW_RATE / 2 and _unsure(rises[beyond], limit):
        rate = min(rate, _in_proportion(rise_at, limit, min(5 * rate, _LOW_RATE)))
    return float(f"{rate:.2g}")


def _in_proportion(rise_at: Callable[[float], float], limit: float, higher: float) -> float:
    """The rate that reaches the limit, scaled down from draws at a higher one.

    A model that bears only a low rate is hurt by rare hits on a few activations. Draws at that rate mostly
    miss those, and so make its mean look too small.
    """
    rise = _cautious_mean([rise_at(higher) for _ in range(_CHECKING_DRAWS)])
    return higher * limit / rise if limit < rise < math.inf else higher


def _enclosing(rises: dict[float, list[float]], limit: float) -> tuple[float, float]:
    """Returns the lowest rate measured beyond the limit (or 1), after the one measured below it (or 0)."""
    measured = [rate for rate in RATES if rises[rate]]
    beyond = min((rate for rate in measured if _cautious_mean(rises[rate]) > limit), default=1.0)
    return max((rate for rate in measured if rate < beyond), default=0.0), beyond


def _cautious_mean(draws: list[float]) -> float:
    """The mean plus its standard error, so that noise lowers the answer more often than it raises it."""
    return math.inf if math.inf in draws else statistics.fmean(draws) + _standard_error(draws)


def _unsure(draws: list[float], limit: float) -> bool:
    return math.inf not in draws and (
        len(draws) < _FEWEST_DRAWS or _standard_error(draws) > _PRECISION * limit
    )


def _standard_error(draws: list[float]) -> float:
    return statistics.stdev(draws) / math.sqrt(len(draws))
