"""The weights of a mixture, by an interior-point method with implicit derivatives.

Gradients and Hessians here are for relative changes in the weights, w·(1 + r) at r = 0. They are
sums over the data of the `shares` that each value's posterior gives to each component.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_TURNS = {"likelihood": 36, "sure": 80}
_COOLING = {"likelihood": 0.5, "sure": 0.7}
_LEAST_BARRIER = 1e-4


class Table(NamedTuple):
    """A row for each value, and a column for each component's density f."""

    mass: Array  # The weight of each row's −log f.
    stakes: Array  # The weight of each row's SURE.
    logs: Array  # log f
    slopes: Array  # f′/f
    bends: Array  # f″/f


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def log_weights(by: str, count: int, table: Table) -> Array:
    """The mixture f that minimises Σ −mass·log f, and `by` "sure" also Σ stakes·(2f″/f − (f′/f)²).

    The second is the part of SURE that depends on f. A barrier that is worth a quarter of one of
    the `count` observations keeps every weight positive, so they vary smoothly with the data.
    """
    size, dtype = table.logs.shape[1], table.logs.dtype

    def advance(turn: Array, logs: Array) -> Array:
        before = jnp.maximum(_COOLING[by] ** turn, _barrier(count)).astype(dtype)
        barrier = jnp.maximum(_COOLING[by] * before, _barrier(count))
        # With the barrier's earlier curvature, a step follows the path as the barrier falls.
        gradient = _derivatives(by, table, logs, barrier)[0]
        hessian = _derivatives(by, table, logs, before)[1]
        if by == "likelihood":
            change = -jnp.linalg.solve(hessian, gradient)
        else:  # It is not convex.
            values, vectors = jnp.linalg.eigh(hessian)
            values = jnp.maximum(jnp.abs(values), barrier / size / 4)
            change = -vectors @ (gradient @ vectors / values)
        return logs + jnp.log1p(change / jnp.maximum(1, -jnp.min(change) / 0.7))

    with jax.default_matmul_precision("highest"):
        return lax.fori_loop(0, _TURNS[by], advance, jnp.full(size, -jnp.log(size), dtype))


@log_weights.defjvp
def _(by: str, count: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The gradient stays 0 as the table changes."""
    logs = log_weights(by, count, *primals)
    with jax.default_matmul_precision("highest"):
        _, push, hessian = jax.jvp(
            lambda t: _derivatives(by, t, logs, _barrier(count)), primals, tangents, has_aux=True
        )
        return logs, -jnp.linalg.solve(hessian, push)


def _barrier(count: int) -> float:
    return max(0.25 / count, _LEAST_BARRIER)


def _derivatives(by: str, table: Table, logs: Array, barrier: Any) -> tuple[Array, Array]:
    """Of the objective, the barrier, and a term that holds the sum of the weights near 1."""
    shares, each = jax.nn.softmax(table.logs + logs[None]), barrier / logs.size
    weighted = table.mass[:, None] * shares
    gradient = table.mass.sum() * jnp.exp(logs) - weighted.sum(0) - each
    hessian = weighted.T @ shares + each * jnp.eye(logs.size, dtype=logs.dtype)
    if by == "likelihood":
        return gradient, hessian

    slope, bend = (jnp.sum(shares * a, 1, keepdims=True) for a in (table.slopes, table.bends))
    tilts = shares * (table.slopes - slope)
    rises = 2 * shares * (table.bends - bend) - 2 * slope * tilts
    cross, w = (table.stakes[:, None] * shares).T @ rises, jax.nn.softmax(logs)
    hessian += jnp.outer(w, w) - cross - cross.T - 2 * (table.stakes[:, None] * tilts).T @ tilts
    return gradient + table.stakes @ rises + jnp.exp(logs) - w, hessian
