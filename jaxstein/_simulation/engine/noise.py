"""A batch of normals, generated in the passes and the layout that its platform runs fastest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstein._simulation.engine.normals import Purpose, Words, direction, radius, random_words
from jaxstein._simulation.engine.plan import Plan

_TILE = 2**13  # Pairs that stay in a core's cache from one pass to the next.


def draw(plan: Plan, key: Array, first: Words) -> Array:
    """The noise of the batch from replication `first`: [batch, size], or [size, batch]."""
    (high, low), batch, pairs = first, plan.batch, (plan.size + 1) // 2
    normals = functools.partial(_normal_pairs, plan, key, high)
    if plan.size == 0:
        return jnp.zeros((0, batch) if plan.batch_last else (batch, 0), plan.dtype)
    if plan.batch_last:
        z = normals(lambda: (low + _iota((pairs, batch), 1), _iota((pairs, batch), 0)))
        return z.reshape(2 * pairs, batch)[: plan.size]

    def tile(start: Any, length: int) -> Array:
        def counters() -> Words:
            # One flat loop, because a loop for each row would leave a scalar remainder in each.
            index = start + lax.iota(np.uint32, length)
            row = lax.div(index, np.uint32(pairs)) if batch > 1 else np.uint32(0)
            return low + row, index - row * np.uint32(pairs)

        return normals(counters)

    tiles = -(-batch * pairs // _TILE) if plan.on_cpu else 1
    if tiles == 1:
        z = tile(np.uint32(0), batch * pairs)
    else:
        length = 64 * -(-batch * pairs // (64 * tiles))
        z = lax.map(lambda start: tile(start, length), length * lax.iota(np.uint32, tiles))
    return z.ravel()[: 2 * batch * pairs].reshape(batch, 2 * pairs)[:, : plan.size]


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(np.uint32, shape, axis)


def _normal_pairs(plan: Plan, key: Array, high: Array, counters: Callable[[], Words]) -> Array:
    """Two normals for each counter, on a new axis 1.

    A CPU runs several short passes faster than one long one, whose chain of dependent operations
    leaves it waiting. A pass has a single output, so pairs travel as complex numbers.
    """
    stored = (
        functools.partial(_stored, lax.optimization_barrier(high))
        if plan.on_cpu
        else lambda compute: compute()
    )

    def packed_words(purpose: Purpose) -> Array:
        words = random_words(key, purpose, high, counters())
        return lax.complex(*(word.view(np.float32) for word in words))

    def box_muller() -> Array:
        length = radius(_joined([part.real for part in packed]))
        x, y = direction(_joined([part.imag for part in packed]))
        return lax.complex(length * x, length * y)

    def unpacked() -> Array:
        both = jnp.expand_dims(points, 1)
        is_even = _iota((1, 2, 1)[: both.ndim], 1) == 0
        return jnp.where(is_even, both.real, both.imag)

    purposes = (Purpose.LEADING_BITS, Purpose.TRAILING_BITS)[: plan.dtype.itemsize // 4]
    packed = [stored(functools.partial(packed_words, purpose)) for purpose in purposes]
    points = stored(box_muller)
    return stored(unpacked) if plan.on_cpu else lax.optimization_barrier(unpacked())


def _joined(parts: list[Array]) -> Array:
    """One unsigned word from the bits of one or two float32 arrays, most significant first."""
    leading, *trailing = (part.view(np.uint32) for part in parts)
    return leading.astype(np.uint64) << 32 | trailing[0] if trailing else leading


def _stored(unknown: Array, compute: Callable[[], Array]) -> Array:
    """`compute()`, written to memory once, where XLA would recompute it inside each consumer.

    A branch that is always taken does this on every version. Some fuse through a barrier.
    """
    result = jax.eval_shape(compute)
    return lax.cond(unknown % 2 < 2, compute, lambda: jnp.zeros(result.shape, result.dtype))
