"""A robust estimate of the noise level."""

import math
from statistics import NormalDist
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstein._tracing.constants import is_concrete
from jaxstein._tracing.layout import Layout, as_arrays, flatten

_QUARTILE = NormalDist().inv_cdf(0.75)
_SHORTEST_AXIS = 8


def estimate_sigma(x: Any, *, axis: int | tuple[int, ...] | None = None) -> Array:
    """Estimate the standard deviation of independent normal noise in `x`.

    It is the median absolute second difference along each `axis`, scaled to be consistent. That
    removes a smooth signal and ignores edges, spikes and outliers while they touch a minority of
    the differences. By default the axes are those of 8 or more entries, which leaves out colour
    channels. With `axis=()` it is the median absolute deviation of the values themselves, which
    suits a sparse signal in no particular order.

    A signal that is neither smooth nor sparse cannot be told from noise, and inflates the estimate.

    >>> ramp = jnp.linspace(0, 100, 10_000) + 2 * jax.random.normal(jax.random.key(0), (10_000,))
    >>> round(float(estimate_sigma(ramp)), 1)
    2.0
    """
    x = as_arrays(x, "The data")
    details = flatten([_details(leaf, axis) for leaf in Layout.of(x).split(x)])
    if details.size < 3:
        raise ValueError(f"Too little data to estimate sigma: {details.size} differences.")
    xp: Any = np if is_concrete(details) else jnp  # NumPy selects a median where XLA has to sort.
    details = xp.asarray(details)
    with np.errstate(all="ignore"):
        sigma = jnp.asarray(xp.median(xp.abs(details - xp.median(details))) / _QUARTILE)
    if is_concrete(sigma):
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(x)):
            raise ValueError("The data must be finite. Fill in or leave out NaN and infinity.")
        if sigma == 0:
            raise ValueError(
                "Most of the data shows no noise: it is constant, rounded coarsely, or too large "
                "for this precision. Estimate sigma on a part that is noisy."
            )
    return sigma


def _details(leaf: Array, axis: int | tuple[int, ...] | None) -> Array:
    long = [index for index, length in enumerate(leaf.shape) if length >= _SHORTEST_AXIS]
    for index in long if axis is None else np.atleast_1d(axis).tolist():
        leaf = jnp.diff(leaf, 2, index) / math.sqrt(6)
    return leaf
