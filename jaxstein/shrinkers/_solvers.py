"""The searches behind the rules for unequal variances."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstein.shrinkers._either import each, frozen, library, settled, with_slope

_GRID = 48
_HALVINGS = 12
_CLIMBS = 20


def least_variance(objective: Callable[[Any], tuple[Any, Any]], most: Any, found: Any) -> Any:
    """The A in [0, most] at which `objective`, a value and its slope, is least, for variances ≥ 1.

    A scan of log(1 + A) finds the lowest valley, and bisection its floor. Two Newton steps then
    reach full precision, and give A its first two derivatives in whatever `objective` reads. If A
    was `found` already, one step gives it the first.
    """
    xp = library(most)
    step = frozen(xp.log1p(most)) / (_GRID - 1)

    def slope(u: Any) -> Any:
        return objective(xp.expm1(u))[1] * xp.exp(u)

    def halve(bracket: Any) -> Any:
        middle, reach = bracket
        return xp.stack([abs(middle - xp.sign(slope(middle)) * reach), reach / 2])

    def descend(u: Any) -> Any:
        rise, curvature = with_slope(slope, u)
        # The floor bounds the step where the objective is flat, or concave at A = 0.
        floor = abs(rise) / step + xp.finfo(u.dtype).eps ** 2
        return xp.maximum(u - rise / xp.maximum(curvature, floor), 0)

    if found is not None:
        return xp.expm1(descend(xp.log1p(found)))
    grid = step * xp.arange(_GRID, dtype=step.dtype)
    u = grid[each(lambda u: objective(xp.expm1(u))[0], grid).argmin()]
    u = frozen(settled(halve, xp.stack([u, step / 2]), _HALVINGS)[0])
    return xp.expm1(descend(descend(u)))


def matching_variance(
    squares: Callable[[Any, Any], tuple[Any, Any]], y: Any, constant: Any, found: Any
) -> Any:
    """The least A ≥ 0 at which Q ≤ `constant`, where `squares(A, y)` gives Q and −dQ/dA.

    Q is a sum of terms c/(λ + A), so 1/Q is concave and nearly straight, and Newton's method climbs
    to the root without passing it. The last two steps give A its first two derivatives. If A was
    `found` already, one step gives it the first.
    """
    xp = library(y)

    def climb(a: Any, y: Any) -> Any:
        total, fall = squares(a, y)
        return xp.maximum(a + (total / constant - 1) * total / xp.where(fall > 0, fall, 1), 0)

    if found is not None:
        return climb(found, y)
    still = frozen(y)
    a = settled(lambda a: climb(a, still), xp.zeros((), y.dtype), _CLIMBS)
    return climb(climb(frozen(a), y), y)


def isotonic_blocks(tops: Array, bottoms: Array, ties: Array) -> Array:
    """Number the runs of entries in which Σ tops / Σ bottoms must be pooled so as never to fall.

    Entries with the same number in `ties`, which counts up from 0, stay together. The method is to
    pool adjacent violators, on a stack of the places at which runs begin.
    """
    size = tops.size
    sums = jax.ops.segment_sum(lax.stop_gradient(jnp.stack([tops, bottoms], 1)), ties, size)

    def advance(_: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        sums, starts, depth, upcoming = state
        below, last = starts[jnp.maximum(depth - 1, 0)], starts[depth]
        a, b = sums[below], sums[last]
        pool = (depth > 0) & (a[0] * b[1] > b[0] * a[1])
        push = ~pool & (upcoming <= ties[-1])
        sums = sums.at[below].add(jnp.where(pool, b, 0))
        starts = starts.at[depth + 1].set(upcoming)
        return sums, starts, depth + push - pool, upcoming + push

    start = sums, jnp.zeros(size + 1, jnp.int32), jnp.int32(0), jnp.int32(1)
    _, starts, depth, _ = lax.fori_loop(0, 2 * size, advance, start)
    begins = jnp.zeros(size, int).at[jnp.where(jnp.arange(size + 1) <= depth, starts, 0)].set(1)
    return jnp.cumsum(begins)[ties] - 1
