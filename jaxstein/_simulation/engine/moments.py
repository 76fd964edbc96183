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
    # By replication modulo LANES:
    lanes: Array  # The count, then each column's sum.
    extremes: Array  # The largest of the first two columns, then of their negatives.


class Moments(NamedTuple):
    """Central moments of the finite replications, in NumPy or JAX arrays."""

    count: Any
    failures: Any
    mean: Any
    unit: Any
    scatter: Any  # Σ (value - mean)(value - mean)ᵀ, each factor divided by its column's unit.
    sizes: Any  # The count in each lane.
    lanes: Any  # Σ (value - mean) / unit, for each column and lane.
    extremes: Any


def no_totals(cases: int, columns: int, dtype: Any, *, cross: bool) -> Totals:
    """The totals of nothing. With `cross`, they keep the products of different columns too."""
    zeros = jnp.zeros((cases, columns), dtype)
    sums = jnp.zeros((cases, 2 + columns + columns ** (1 + cross)), dtype)
    lanes = jnp.zeros((cases, 1 + columns, LANES), dtype)
    extremes = jnp.full((cases, 2, min(columns, 2), LANES), -np.inf, dtype)
    return Totals(zeros, zeros, sums, sums, lanes, extremes)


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
    lanes = _by_lane(jnp.sum, jnp.vstack([kept.astype(block.dtype), scaled]), 0, first)
    signed = jnp.where(kept[None, None], jnp.stack([block[:2], -block[:2]]), -np.inf)
    extremes = jnp.maximum(totals.extremes, _by_lane(jnp.max, signed, -np.inf, first))
    return Totals(origin, unit, sums, carries, totals.lanes + lanes, extremes)


def or_one(unit: Any) -> Any:
    return unit + (unit == 0)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum of a and b, and exactly what the rounding lost (Knuth's TwoSum)."""
    total = a + b
    taken = total - a
    return total, lax.stop_gradient((a - (total - taken)) + (b - taken))


def _by_lane(reduce: Any, rows: Array, blank: float, first: Array) -> Array:
    """Reduce the last axis, which starts at replication `first`, to one value for each lane."""
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % LANES)]
    padded = jnp.pad(lax.stop_gradient(rows), padding, constant_values=blank)
    lanes = reduce(padded.reshape(*rows.shape[:-1], -1, LANES), -2)
    return jnp.roll(lanes, (first % LANES).astype(np.int32), -1)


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
    mean, sizes = totals.origin + unit * shift, totals.lanes[:, 0]
    lanes = totals.lanes[:, 1:] - shift[:, :, None] * sizes[:, None]
    return Moments(count, failures, mean, unit, scatter, sizes, lanes, totals.extremes)


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of two runs taken together, on the host."""
    count = a.count + b.count
    share = b.count / np.maximum(count, 1)
    unit = or_one(np.maximum(a.unit * (a.count > 0)[:, None], b.unit * (b.count > 0)[:, None]))
    scatter = (a.count * share)[:, None, None] * _outer((b.mean - a.mean) / unit)
    mean, lanes = a.mean + share[:, None] * (b.mean - a.mean), 0
    for part in (a, b):
        scatter += part.scatter * _outer(part.unit / unit)
        lanes += part.lanes * (part.unit / unit)[:, :, None]
        lanes += ((part.mean - mean) / unit)[:, :, None] * part.sizes[:, None]
    sizes, extremes = a.sizes + b.sizes, np.maximum(a.extremes, b.extremes)
    return Moments(count, a.failures + b.failures, mean, unit, scatter, sizes, lanes, extremes)


def _outer(rows: Any) -> Any:
    return rows[:, :, None] * rows[:, None, :]
