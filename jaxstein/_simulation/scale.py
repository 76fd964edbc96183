"""The size of the noise in the units of the loss, which error bars need where a sample is flat."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxstein._sure.formula import Formula, Inputs
from jaxstein._tracing.layout import flatten


def noise_scale(formula: Formula, mean: Any, inputs: Inputs) -> Array:
    """The largest share of the loss that a coordinate has when each is one noise level off."""
    leaves = formula.shrinker.layout.split(mean)
    zeros = [jnp.zeros_like(leaf) for leaf in leaves]
    errors = [zero + unit for zero, unit in zip(zeros, formula.units(leaves, inputs), strict=True)]
    return lax.stop_gradient(jnp.abs(flatten(formula.loss(errors, zeros, inputs))).max(initial=0))
