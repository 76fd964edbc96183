"""From moments to estimates with error bars. The same code runs in NumPy and under a JAX trace."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxstein._simulation.engine.moments import Moments

Controls = tuple[tuple[float, ...], ...]

_UNSEEN_EVENT = 2.5  # The floor of a fitted standard error, in units of sd / n.
_COLLINEAR = 100  # In units of rounding error.
_IMPLAUSIBLE = 6  # In standard errors.
_LARGEST_TAIL = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summary:
    """What a simulation found. Means are over the replications in which every column was finite."""

    value: Any  # The mean of column 0, by control variates where there are any.
    stderr: Any
    means: Any  # The plain mean of each column.
    stderrs: Any
    replications: Any  # Including the failures.
    failures: Any
    heavy_tailed: Any  # Column 0 seems to have infinite variance, so `stderr` is too small.
    device: str = dataclasses.field(metadata={"static": True})


def summarise(
    moments: Moments, replications: int, controls: Controls, dtype: Any, device: str, xp: Any
) -> Summary:
    """Summarise columns that were computed in `dtype`; `xp` is `numpy` or `jax.numpy`."""
    n = moments.count
    means = xp.where(n > 0, moments.mean, np.nan)
    variances = xp.maximum(xp.diagonal(moments.scatter), 0) / xp.maximum(n - 1, 1)
    stderrs = xp.where(n > 1, moments.unit * xp.sqrt(variances / xp.maximum(n, 1)), np.nan)
    value, stderr = means[0], stderrs[0]
    # Derivatives are those of the plain mean. A control need not keep its mean of 0 when it is
    # differentiated draw by draw: SURE, for one, has steps.
    fixed = moments if xp is np else jax.lax.stop_gradient(moments)
    if controls:
        correction, error = _regress(fixed, controls, float(np.finfo(dtype).eps), xp)
        helps = error < stderr
        value, stderr = value - xp.where(helps, correction, 0), xp.where(helps, error, stderr)
    heavy_tailed = _is_heavy_tailed(fixed, replications, xp)
    return Summary(
        value, stderr, means, stderrs, replications, moments.failures, heavy_tailed, device
    )


def _regress(moments: Moments, controls: Controls, eps: float, xp: Any) -> tuple[Any, Any]:
    """What the controls subtract from the mean of column 0, and the standard error that is left.

    Gaussian elimination takes the controls in turn, and passes over any that is constant, or a
    combination of the earlier ones, to within rounding.
    """
    n = xp.maximum(moments.count, 1)
    rows = xp.asarray([np.eye(moments.mean.size)[0], *controls], moments.mean.dtype)
    rows = rows * moments.unit[None]
    rows = rows / xp.maximum(xp.abs(rows).max(1, keepdims=True), np.finfo(np.float32).tiny)
    scatter = _transform(rows, _transform(rows, moments.scatter))
    mean = _transform(rows, (moments.mean / moments.unit)[None])[:, 0]
    spreads = xp.sqrt(xp.maximum(xp.diagonal(moments.scatter), 0))
    rounding = _COLLINEAR * eps * _transform(xp.abs(rows), spreads[None])[:, 0] ** 2

    # A control whose mean is plainly not 0, such as loss − SURE at an unseen jump, would bias.
    plausible = (n * mean) ** 2 <= _IMPLAUSIBLE**2 * xp.diagonal(scatter)

    total = xp.maximum(scatter[0, 0], 0)
    correction = leverage = used = 0
    for j in range(1, len(rows)):
        usable = (scatter[j, j] > rounding[j]) & plausible[j]
        precision = usable / xp.where(usable, scatter[j, j], 1)
        slopes = scatter[:, j] * precision
        correction += slopes[0] * mean[j]
        leverage += precision * mean[j] ** 2
        used += usable
        mean, scatter = mean - slopes * mean[j], scatter - xp.outer(slopes, scatter[j])

    residual = xp.maximum(scatter[0, 0], eps * total) / xp.maximum(n - 1 - used, 1)
    # A fit can be perfect only because the sample missed a rare kink. An event too rare to have
    # been seen has probability O(1/n), and the slopes' own bias is of that order too.
    unseen = (_UNSEEN_EVENT / n) ** 2 * total / n
    variance = residual * (1 / n + leverage) + unseen + (eps * mean[0]) ** 2
    return moments.unit[0] * correction, moments.unit[0] * xp.sqrt(variance)


def _transform(rows: Any, matrix: Any) -> Any:
    """rows @ matrix.T, without the reduced precision that a GPU gives to matrix products."""
    return (rows[:, None] * matrix[None]).sum(-1)


def _is_heavy_tailed(moments: Moments, replications: int, xp: Any) -> Any:
    """Whether Hill's index of the largest deviations exceeds 1/2, where variance turns infinite.

    The largest of the lanes' maxima stand in for the largest of all.
    """
    tail = min(round(replications**0.4), _LARGEST_TAIL)
    centre = moments.mean[0]
    deviations = xp.maximum(moments.extremes[0] - centre, moments.extremes[1] + centre)
    largest = xp.sort(deviations)[-tail - 1 :]
    valid = largest[0] > 0
    index = xp.log(xp.where(valid, largest[1:] / xp.where(valid, largest[0], 1), 1)).mean()
    # The margin is a little over one standard error of the index.
    return index > 0.5 + 0.6 / math.sqrt(tail)
