"""Loops and derivatives for JAX arrays, or for NumPy's, which have nothing to compile."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_NUDGE = 1e-6


def library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def product(a: Any, b: Any) -> Any:
    return a @ b if library(a) is library(b) is np else jnp.matmul(a, b, precision="highest")


def frozen(array: Any) -> Any:
    return array if library(array) is np else lax.stop_gradient(array)


def each(fn: Callable[[Any], Any], points: Any) -> Any:
    return np.array([*map(fn, points)]) if library(points) is np else lax.map(fn, points)


def settled(advance: Callable[[Any], Any], state: Any, turns: int) -> Any:
    """`state` after so many turns. NumPy stops once it moves by no more than rounding."""
    if library(state) is jnp:
        return lax.fori_loop(0, turns, lambda _, state: advance(state), state)
    for _ in range(turns):
        before, state = state, advance(state)
        if (abs(state - before) <= 1e-14 * abs(state)).all():
            break
    return state


def with_slope(fn: Callable[[Any], Any], u: Any) -> tuple[Any, Any]:
    """A scalar function's value and derivative, which in NumPy is good to about six digits."""
    if library(u) is jnp:
        return jax.jvp(fn, [u], [jnp.ones_like(u)])
    return (value := fn(u)), (fn(u + _NUDGE) - value) / _NUDGE
