"""The searches behind the rules for unequal variances."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_GRID = 48
_HALVINGS = 12
_CLIMBS = 20


def least_variance(objective: Callable[[Array], Array], most: Array) -> Array:
    """The A in [0, most] at which `objective` is least, for variances of 1 or more.

    A scan of log(1 + A) finds the lowest valley, and bisection its floor. Two Newton steps then
    reach full precision, and give A its first two derivatives in whatever `objective` reads.
    """

    def value(u: Array) -> Array:
        return objective(jnp.expm1(u))

    def derivative(fn: Callable[[Array], Array], u: Array) -> tuple[Array, Array]:
        return jax.jvp(fn, [u], [jnp.ones_like(u)])

    def slope(u: Array) -> Array:
        return derivative(value, u)[1]

    def halve(_: Any, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle, reach = bracket
        return jnp.abs(middle - jnp.sign(slope(middle)) * reach), reach / 2

    step = lax.stop_gradient(jnp.log1p(most)) / (_GRID - 1)
    grid = step * jnp.arange(_GRID, dtype=step.dtype)
    u = grid[jnp.argmin(lax.map(value, grid))]
    u = lax.stop_gradient(lax.fori_loop(0, _HALVINGS, halve, (u, step / 2))[0])
    for _ in range(2):
        rise, curvature = derivative(slope, u)
        # The floor bounds the step where the objective is flat, or concave at A = 0.
        floor = jnp.abs(rise) / step + jnp.finfo(u.dtype).eps ** 2
        u = jnp.maximum(u - rise / jnp.maximum(curvature, floor), 0)
    return jnp.expm1(u)


def matching_variance(
    squares: Callable[[Array, Array], tuple[Array, Array]], y: Array, constant: Any
) -> Array:
    """The least A ≥ 0 at which Q ≤ `constant`, where `squares(A, y)` gives Q and −dQ/dA.

    Q is a sum of terms c/(λ + A), so 1/Q is concave and nearly straight, and Newton's method climbs
    to the root without passing it. The last two steps give A its first two derivatives.
    """

    def climb(a: Array, y: Array) -> Array:
        total, fall = squares(a, y)
        return jnp.maximum(a + (total / constant - 1) * total / jnp.where(fall > 0, fall, 1), 0)

    still, zero = lax.stop_gradient(y), jnp.zeros((), y.dtype)
    a = lax.fori_loop(0, _CLIMBS, lambda _, a: climb(a, still), zero)
    return climb(climb(lax.stop_gradient(a), y), y)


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
