"""Help with the tangents that a `custom_jvp` with symbolic zeros takes and gives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero


def is_change(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def no_change(leaf: Any) -> Any:
    """The tangent of something that stays as it is."""
    inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
    return jnp.zeros_like(leaf) if inexact else np.zeros(leaf.shape, jax.dtypes.float0)


def change_in(
    fn: Callable[..., Any], primals: Any, tangents: Any, wrap: Callable[..., Any] = lambda fn: fn
) -> Any:
    """The tangent of `fn(*primals)`, from differentiating `wrap(fn)` in the leaves that change."""
    tree: Any
    leaves, tree = jax.tree.flatten(primals)
    changes = {p: t for p, t in enumerate(jax.tree.leaves(tangents)) if is_change(t)}

    def at(changed: dict[int, Any]) -> Any:
        return fn(*tree.unflatten(changed.get(p, leaf) for p, leaf in enumerate(leaves)))

    return jax.jvp(wrap(at), [{p: leaves[p] for p in changes}], [changes])[1]
