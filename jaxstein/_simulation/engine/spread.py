"""Standard errors that hold up when a mean is skewed, or rests on a few rare events.

They read the shape of a mean's distribution from its `parts`: what each lane of replications adds
to its error. The parts are independent, so their cumulants add up to those of the mean.
"""

import math
from typing import Any

_SKEW = 8
_FADING = 1.5


def unseen_event(n: Any, size: int, xp: Any) -> Any:
    """What an event too rare to have been seen could add to a mean loss, in units of σ².

    The noise in n replications reaches about √(2 log(n·size))·σ. A jump that lies just beyond it
    can throw a coordinate about twice as far, and does so about once in n.
    """
    return 2**2 * 2 * (xp.log(n) + math.log(max(size, 1))) / n


def widened(stderr: Any, parts: Any, event: Any, xp: Any) -> Any:
    """A sample's `stderr`, allowing for the shape of its `parts` along their last axis.

    `event` is what one event too rare to have been seen could add to the mean.
    """
    peak = xp.abs(parts).max(-1, keepdims=True)
    parts = parts / xp.where(peak > 0, peak, 1)
    squares = parts * parts
    second, third, fourth = (
        xp.maximum(xp.abs((squares * power).sum(-1)), least)
        for power, least in ((1, 1), (parts, 0), (squares, 1))
    )
    # A sample that falls short of a skewed mean understates its variance too. For a count of k
    # events the squared skewness is 1/k, so this adds to the count, as a score interval does.
    stderr = stderr * xp.sqrt(1 + _SKEW * third**2 / second**3)
    # For k equal events this is k. The sample speaks for itself once it has a few.
    events = xp.where(peak[..., 0] > 0, second**2 / fourth, 0)
    return xp.hypot(stderr, event * xp.exp(-_FADING * events))
