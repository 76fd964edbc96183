"""A diagonal from random signs, spread over a colouring so that neighbours never share a probe."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstein._divergence.hashing import random_words
from jaxstein._tracing.layout import total

_BATCH_ENTRIES = 2**17  # Of probes taken at once. A network holds many times as many.

Response = Callable[..., Sequence[Array]]


def by_probes(
    response: Response,
    x: Sequence[Array],
    weights: Sequence[Any] | None,
    probes: int,
    key: Array,
    batched: bool = True,
) -> tuple[list[Array], Array]:
    """Estimate the diagonal of `response`, and the standard error of its sum under `weights`.

    An entry's error comes from the others of its colour. Repeating some colours with new signs
    measures it; the result is right for a symmetric map, and at most √2 too large otherwise.
    """
    size = sum(leaf.size for leaf in x)
    probes = min(probes, size)
    repeats = 0 if weights is None or probes == size else -(-probes // 4)
    start = (random_words(key, len(x), ()) % probes).astype(jnp.int32)
    colours = [(own + start) % probes for own in colouring(x, probes)]
    signs = [random_words(key, index, leaf.shape) for index, leaf in enumerate(x)]

    def probe(turn: Array) -> list[list[Array]]:
        """What one probe adds to the first estimate, and to the second."""
        again = turn >= probes
        vectors = [
            ((own == turn % probes) * jnp.where(bits >> again & 1, 1, -1)).astype(leaf.dtype)
            for own, bits, leaf in zip(colours, signs, x, strict=True)
        ]
        found = [jnp.where(v, v * r, 0) for v, r in zip(vectors, response(*vectors), strict=True)]
        return [[jnp.where(again == n, a, 0) for a in found] for n in range(1 + bool(repeats))]

    turns = probes + repeats
    fitting = (k for k in range(1, turns + 1) if turns % k == 0 and k * size <= _BATCH_ENTRIES)
    first, *second = _summed(probe, turns, max(fitting, default=1) if batched else 1)
    if weights is None or not repeats:
        return first, jnp.zeros((), jnp.result_type(*x))
    # Weights are variances, whose squares may be out of range.
    unit = jnp.array([1e-36, *map(jnp.max, weights)]).max()
    parts = zip(weights, first, second[0], colours, strict=True)
    squares = total(
        [jnp.where(own < repeats, w / unit * (a - b), 0) ** 2 for w, a, b, own in parts]
    )
    return first, lax.stop_gradient(unit) * jnp.sqrt(lax.stop_gradient(squares) * probes / repeats)


def _summed(fn: Callable[[Array], Any], count: int, batch: int) -> Any:
    """The sum of `fn(n)` for n below `count`, taken `batch` at a time."""

    def add(sums: Any, numbers: Array) -> tuple[Any, None]:
        if batch == 1:
            return jax.tree.map(jnp.add, sums, fn(numbers[0])), None
        return jax.tree.map(lambda a, b: a + b.sum(0), sums, jax.vmap(fn)(numbers)), None

    numbers = jnp.arange(count, dtype=jnp.int32).reshape(-1, batch)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, numbers[0, 0]))
    if batch == count:
        return add(zeros, numbers[0])[0]
    # Under `grad`, each batch is worked out again and not kept.
    return lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, numbers)[0]


def colouring(x: Sequence[Array], count: int) -> list[Array]:
    """Give each entry one of `count` colours, with those of one colour far apart."""
    sizes = [leaf.size for leaf in x]
    colours = []
    for index, leaf in enumerate(x):
        if sum(sizes) <= count:
            own = sum(sizes[:index]) + jnp.arange(leaf.size).reshape(leaf.shape)
        else:
            own = jnp.full(leaf.shape, index * (count // len(x) or 1), jnp.int32)
            for axis, stride in enumerate(_strides(leaf.shape, count)):
                own += lax.broadcasted_iota(jnp.int32, leaf.shape, axis) % count * stride
        colours.append(own % count)
    return colours


@functools.lru_cache(64)
def _strides(shape: tuple[int, ...], count: int) -> list[int]:
    """The lattice colour = Σ stride·index (mod count) under which near entries clash least."""
    axes = [axis for axis, length in enumerate(shape) if length > 1][-4:]
    strides = [1] * len(shape)
    if len(axes) > 1:
        reach = min(int(count ** (1 / 2)) + 1, 9 if len(axes) == 2 else 3)
        lengths = np.take(shape, axes)
        spans = (range(-min(reach, n - 1), min(reach, n - 1) + 1) for n in lengths)
        offsets = np.array([offset for offset in itertools.product(*spans) if any(offset)])
        harm = np.prod(1 - np.abs(offsets) / lengths, 1) * 16.0 ** -np.abs(offsets).max(1)
        harm /= np.sum(offsets**2, 1)
        candidates = np.random.default_rng(0).integers(count, size=(2000, len(axes)))
        best = candidates[np.argmin((candidates @ offsets.T % count == 0) @ harm)]
        for axis, stride in zip(axes, best.tolist(), strict=True):
            strides[axis] = stride
    return strides
