"""Differences along a probe, which see what a derivative cannot: jumps, and kinks that move."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstein._divergence.probes import Response
from jaxstein._tracing.program import Program


class Stencil(NamedTuple):
    """Σ values·f(x + node·h·v)/h − Σ slopes·f′(x + node·h·v)·v."""

    nodes: tuple[int, ...]
    values: tuple[float, ...]
    slopes: tuple[float, ...] | None = None


CENTRAL = Stencil((-1, 1), (-1 / 2, 1 / 2))
EXTRAPOLATED = Stencil((-2, -1, 1, 2), (1 / 12, -2 / 3, 2 / 3, -1 / 12))
# The extrapolated difference, less its own integral of the derivative, by a rule that is exact up
# to degree 5. What is smooth cancels, so only what the derivative misses is smoothed.
MISSED = Stencil(
    (-2, -1, 0, 1, 2),
    (1 / 12, -2 / 3, 0, 2 / 3, -1 / 12),
    (-1 / 30, 2 / 15, 4 / 5, 2 / 15, -1 / 30),
)


def differenced(
    stencil: Stencil,
    program: Program,
    x: Sequence[Array],
    params: Sequence[Any],
    h: Sequence[Any],
    fused: bool,
) -> Response:
    """The response to a probe, with a step of `h` for each coordinate.

    If `fused`, the program is repeated for each node, so that XLA can take all in one pass.
    """

    def response(*probe: Array) -> list[Array]:
        moves = [step * v for step, v in zip(h, probe, strict=True)]

        def add(sums: list[Array], row: Array) -> tuple[list[Array], None]:
            node, of_value, of_slope = row
            at = [(a + node * move).astype(a.dtype) for a, move in zip(x, moves, strict=True)]
            if stencil.slopes:
                values, slopes = jax.jvp(lambda *at: program(*at, *params), at, moves)
            else:
                values, slopes = program(*at, *params), moves
            # The weights of the values add up to 0, so taking x off only spares their digits.
            parts = zip(sums, x, values, slopes, strict=True)
            return [
                (s + of_value * (f - a) - of_slope * g).astype(s.dtype) for s, a, f, g in parts
            ], None

        rows = [stencil.nodes, stencil.values, stencil.slopes or [0] * len(stencil.nodes)]
        table = jnp.array(rows, jnp.result_type(*x)).T
        sums, _ = lax.scan(add, [jnp.zeros_like(leaf) for leaf in x], table, unroll=fused)
        return [part / step for part, step in zip(sums, h, strict=True)]

    return response
