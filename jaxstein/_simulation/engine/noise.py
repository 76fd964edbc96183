"""A batch of normals, generated in the passes and the layout that its platform runs fastest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstein._compile import stored_once
from jaxstein._simulation.engine.normals import Purpose, Words, direction, radius, random_words
from jaxstein._simulation.engine.plan import Plan

_TILE = 2**13  # Pairs that stay in a core's cache from one pass to the next.


def draw(plan: Plan, key: Array, first: Words) -> Array:
    """The noise of the batch from replication `first`: [batch, size], or [size, batch]."""
    (high, low), batch, pairs = first, plan.batch, (plan.size + 1) // 2
    normals = functools.partial(_in_passes if plan.on_cpu else _at_once, plan, key, high)
    if plan.size == 0:
        return jnp.zeros((0, batch) if plan.batch_last else (batch, 0), plan.dtype)
    if plan.batch_last:
        z = normals(lambda: (low + _iota((pairs, batch), 1), _iota((pairs, batch), 0)), 1)
        return z.reshape(2 * pairs, batch)[: plan.size]
    if not plan.on_cpu:
        z = normals(lambda: (low + _iota((batch, pairs), 0), _iota((batch, pairs), 1)), 2)
        return z.reshape(batch, 2 * pairs)[:, : plan.size]

    def tile(start: Any, length: int) -> Array:
        def counters() -> Words:
            # One flat loop, because a loop for each row would leave a scalar remainder in each.
            index = start + lax.iota(np.uint32, length)
            row = lax.div(index, np.uint32(pairs)) if batch > 1 else np.uint32(0)
            return low + row, index - row * np.uint32(pairs)

        return normals(counters, 1)

    if (tiles := -(-batch * pairs // _TILE)) == 1:
        z = tile(np.uint32(0), batch * pairs)
    else:
        length = 64 * -(-batch * pairs // (64 * tiles))
        z = lax.map(lambda start: tile(start, length), length * lax.iota(np.uint32, tiles))
    return z.ravel()[: 2 * batch * pairs].reshape(batch, 2 * pairs)[:, : plan.size]


def _at_once(plan: Plan, key: Array, high: Array, counters: Callable[[], Words], axis: int) -> Any:
    """Two normals for each counter, on a new `axis`.

    A card makes both in one kernel and stores them apart. Whatever reads them interleaves them.
    """
    words = [random_words(key, purpose, high, counters()) for purpose in _purposes(plan)]
    even, odd = (jnp.expand_dims(a, axis) for a in lax.optimization_barrier(_box_muller(words)))
    return jnp.where(_is_even(even, axis), even, odd)


def _in_passes(
    plan: Plan, key: Array, high: Array, counters: Callable[[], Words], axis: int
) -> Any:
    """The same for a CPU, which runs several short passes faster than one long one.

    A long chain of dependent operations leaves it waiting. A pass has a single output, so pairs
    travel as complex numbers.
    """
    stored = functools.partial(stored_once, high)

    def packed_words(purpose: Purpose) -> Array:
        words = random_words(key, purpose, high, counters())
        return lax.complex(*(word.view(np.float32) for word in words))

    def points() -> Array:
        words = [(part.real.view(np.uint32), part.imag.view(np.uint32)) for part in packed]
        return lax.complex(*_box_muller(words))

    def unpacked() -> Array:
        both = jnp.expand_dims(pairs, axis)
        return jnp.where(_is_even(both, axis), both.real, both.imag)

    packed = [stored(functools.partial(packed_words, purpose)) for purpose in _purposes(plan)]
    pairs = stored(points)
    return stored(unpacked)


def _purposes(plan: Plan) -> tuple[Purpose, ...]:
    return (Purpose.LEADING_BITS, Purpose.TRAILING_BITS)[: plan.dtype.itemsize // 4]


def _box_muller(words: Sequence[Words]) -> tuple[Array, Array]:
    """Two normals from one block of bits, or in float64 from two."""
    for_length, for_angle = (
        leading.astype(np.uint64) << 32 | trailing[0] if trailing else leading
        for leading, *trailing in zip(*words, strict=True)
    )
    length, (x, y) = radius(for_length), direction(for_angle)
    return length * x, length * y


def _is_even(like: Array, axis: int) -> Array:
    return _iota(tuple(1 + (other == axis) for other in range(like.ndim)), axis) == 0


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(np.uint32, shape, axis)
