"""Running moments of the columns, in constant memory and without drift in float32.

Every array here has a leading axis of cases, which do not affect one another.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LANES = 1024


class Totals(NamedTuple):
    """Sums of (value - origin) / unit, as they are kept on the device.

    The origin and unit come from the first values seen. They stop a large mean from swamping the
    spread, and squares from overflowing or vanishing. Each sum is the unevaluated pair
    `sums + carries`, which doubles its precision.
    """

    origin: Array
    unit: Array
    sums: Array  # The count, the failures, each column's sum, then the sums of products.
    carries: Array
    extremes: Array  # The largest of column 0 and of its negative, by replication modulo LANES.


class Moments(NamedTuple):
    """Central moments of the finite replications, in NumPy or JAX arrays."""

    count: Any
    failures: Any
    mean: Any
    unit: Any
    scatter: Any  # Σ (value - mean)(value - mean)ᵀ, each factor divided by its column's unit.
    extremes: Any


def no_totals(cases: int, columns: int, dtype: Any, *, cross: bool) -> Totals:
    """The totals of nothing. With `cross`, they keep the products of different columns too."""
    zeros = jnp.zeros((cases, columns), dtype)
    sums = jnp.zeros((cases, 2 + columns + columns ** (1 + cross)), dtype)
    return Totals(zeros, zeros, sums, sums, jnp.full((cases, 2, LANES), -np.inf, dtype))


def add_block(totals: Totals, values: list[Array], first: Array, live: Array) -> Totals:
    """Add the first `live` entries of each column, which start at replication `first`."""
    return jax.vmap(_add_to_case, (0, 0, None, None))(totals, values, first, live)


def _add_to_case(totals: Totals, values: list[Array], first: Array, live: Array) -> Totals:
    wanted = lax.iota(np.int32, values[0].size) < live
    block = jnp.stack(values)
    kept = wanted
    for column in values:
        kept &= jnp.isfinite(column)
    count = jnp.sum(kept, dtype=block.dtype)

    fixed = lax.stop_gradient(jnp.where(kept[None], block, 0))
    origin = jnp.where(totals.sums[0] > 0, totals.origin, fixed.sum(1) / jnp.maximum(count, 1))
    unit = jnp.where(totals.unit > 0, totals.unit, jnp.abs(fixed).max(1))
    scaled = jnp.where(kept[None], block - origin[:, None], 0) * (1 / or_one(unit))[:, None]
    cross = totals.sums.size > 2 + 2 * len(values)
    products = (scaled[:, None] * scaled[None] if cross else scaled**2).sum(-1)
    terms = jnp.hstack([count, live.astype(count.dtype) - count, scaled.sum(1), products.ravel()])

    sums, carries = two_sum(totals.sums, terms + totals.carries)
    extremes = _lane_extremes(lax.stop_gradient(values[0]), kept, first)
    return Totals(origin, unit, sums, carries, jnp.maximum(totals.extremes, extremes))


def or_one(unit: Any) -> Any:
    return unit + (unit == 0)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum of a and b, and exactly what the rounding lost (Knuth's TwoSum)."""
    total = a + b
    taken = total - a
    return total, lax.stop_gradient((a - (total - taken)) + (b - taken))


def _lane_extremes(column: Array, kept: Array, first: Array) -> Array:
    signs = np.array([[1], [-1]], column.dtype)
    signed = jnp.where(kept[None], signs * column[None], -np.inf)
    padded = jnp.pad(signed, ((0, 0), (0, -column.size % LANES)), constant_values=-np.inf)
    return jnp.roll(padded.reshape(2, -1, LANES).max(1), (first % LANES).astype(np.int32), axis=1)


def centred(totals: Totals, xp: Any) -> Moments:
    """The moments that `totals` hold; `xp` is `numpy` or `jax.numpy`."""
    columns, unit = totals.origin.shape[1], or_one(totals.unit)
    sums = totals.sums + totals.carries
    count, failures, products = sums[:, 0], sums[:, 1], sums[:, 2 + columns :]
    shift = sums[:, 2 : 2 + columns] / xp.maximum(count, 1)[:, None]
    excess = count[:, None, None] * _outer(shift)
    if products.shape[1] == columns:
        scatter = (products[:, None] - excess) * xp.eye(columns, dtype=sums.dtype)[None]
    else:
        scatter = products.reshape(-1, columns, columns) - excess
    return Moments(count, failures, totals.origin + unit * shift, unit, scatter, totals.extremes)


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of two runs taken together, on the host."""
    count = a.count + b.count
    share = b.count / np.maximum(count, 1)
    unit = or_one(np.maximum(a.unit * (a.count > 0)[:, None], b.unit * (b.count > 0)[:, None]))
    scatter = (a.count * share)[:, None, None] * _outer((b.mean - a.mean) / unit)
    for part in (a, b):
        scatter += part.scatter * _outer(part.unit / unit)
    mean = a.mean + share[:, None] * (b.mean - a.mean)
    extremes = np.maximum(a.extremes, b.extremes)
    return Moments(count, a.failures + b.failures, mean, unit, scatter, extremes)


def _outer(rows: Any) -> Any:
    return rows[:, :, None] * rows[:, None, :]
