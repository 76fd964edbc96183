"""What error bars can know of a loss from the problem itself, where a sample says nothing."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxstein._simulation.engine.spread import Loss
from jaxstein._sure.evaluate import compiled
from jaxstein._sure.formula import Formula, Inputs
from jaxstein._tracing.layout import flatten


def known_loss(formula: Formula, mean: Any, inputs: Inputs, *, sure: bool) -> Loss:
    jumps = bool(formula.settings.flaw or formula.plan.smoothing)
    return Loss(compiled(formula, _noise_scale)(mean, inputs), jumps, sure)


def _noise_scale(formula: Formula, mean: Any, inputs: Inputs) -> Array:
    """The largest share of the loss that a coordinate has when each is one noise level off."""
    leaves = formula.shrinker.layout.split(mean)
    zeros = [jnp.zeros_like(leaf) for leaf in leaves]
    errors = [zero + unit for zero, unit in zip(zeros, formula.units(leaves, inputs), strict=True)]
    return lax.stop_gradient(jnp.abs(flatten(formula.loss(errors, zeros, inputs))).max(initial=0))
