"""Gradient steps in units of the parameters' own size, which shorten when progress stops."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_CUT = 0.4
_CUTS = 5


class Pace(NamedTuple):
    """Follows a value that should fall, and cuts the step each time that it has stalled."""

    record: Any = jnp.inf
    stalls: Any = 0
    cuts: Any = 0

    @property
    def factor(self) -> Any:
        return _CUT**self.cuts

    @property
    def settled(self) -> Any:
        return self.cuts >= _CUTS

    def after(self, value: Any, tolerance: Any, patience: int, xp: Any = jnp) -> "Pace":
        gained = value < self.record - tolerance
        stalls = xp.where(gained, 0, self.stalls + 1)
        record = xp.where(gained, value, self.record)
        return Pace(record, stalls % patience, self.cuts + stalls // patience)


def size_of(leaf: Array) -> Array:
    """The root mean square, without overflow."""
    largest = jnp.max(jnp.abs(leaf), initial=0)
    return largest * jnp.sqrt(jnp.mean(jnp.abs(leaf / jnp.where(largest > 0, largest, 1)) ** 2))


def relative_adam(rate: float, units: Any, sizes: Any) -> Any:
    """Adam with steps of `rate` times `sizes(params)`, whatever the `units` of the parameters."""
    import optax

    return optax.chain(
        optax.stateless(lambda slopes, _: jax.tree.map(jnp.multiply, slopes, units)),
        optax.clip_by_global_norm(1.0),
        optax.scale_by_adam(b2=0.99, eps=1e-12),
        optax.stateless(
            lambda moves, params: jax.tree.map(lambda a, b: -rate * a * b, moves, sizes(params))
        ),
    )


def take_step(optimizer: Any, state: Any, params: Any, slopes: Any, factor: Any) -> tuple[Any, Any]:
    """The new parameters and state. A gradient that is not finite counts as 0."""
    slopes = jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), jnp.conj(a), 0), slopes)
    moves, state = optimizer.update(slopes, state, params)
    return jax.tree.map(lambda a, b: (a + factor * b).astype(a.dtype), params, moves), state
