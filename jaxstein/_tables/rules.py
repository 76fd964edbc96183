"""The catalogue's rules behind each `method`, compiled in float64, and their SURE."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxstein import shrinkers
from jaxstein._compile import hasty_jit
from jaxstein._sure.api import sure
from jaxstein._tracing.constants import promoting

DEFAULT = "james-stein"
METHODS: dict[str, Callable[..., shrinkers.Fit]] = {
    DEFAULT: shrinkers.unequal_moments.fit,
    "sure": shrinkers.unequal_sure.fit,
    "reml": functools.partial(shrinkers.unequal_likelihood.fit, restricted=True),
    "ml": shrinkers.unequal_likelihood.fit,
    "mixture": shrinkers.unequal_moments.fit,  # For the line. The mixture is fitted round it.
}
_SMALL = 20_000  # Entries in the largest array, below which compiling is most of the time.


class Fitted(NamedTuple):
    """The target is basis @ coefficients + offset. `slope` is ∂estimateᵢ/∂xᵢ for a fixed prior."""

    estimate: Any
    slope: Any
    coefficients: Any
    offset: Any
    prior_variance: Any
    moment_variance: Any  # The default rule's prior variance, on which the intervals rest.
    diagonal: Any  # Of the whole rule's Jacobian, if the fitting was counted.


def fit(method: str, x: np.ndarray, sigma: np.ndarray, basis: np.ndarray) -> Fitted:
    """Shrink `x` towards the span of `basis`, whose orthonormal columns begin with a constant."""
    return _run(method, x, sigma, basis, False)


def risk_estimate(method: str, x: np.ndarray, sigma: np.ndarray, basis: np.ndarray) -> float:
    """What `js.sure` gives for the rule, without its seconds of searching a solver for jumps.

    SURE reads only a rule's value and its Jacobian's diagonal, so it is given a line with both.
    """
    found = _run(method, x, sigma, basis, True)
    with jax.enable_x64(True):
        origin = np.zeros(x.size)  # Moved to the data, which changes nothing but rounding.
        return float(sure(_tangent, origin, found.estimate - x, found.diagonal, sigma=sigma.copy()))


def _tangent(x: Array, intercepts: Array, slopes: Array) -> Array:
    return intercepts + slopes * x


def _run(method: str, x: np.ndarray, sigma: np.ndarray, basis: np.ndarray, counted: bool) -> Fitted:
    size = basis.size + x.size * 60 * (method == "mixture")
    with jax.enable_x64(True):
        return jax.device_get(_compiled(method, size < _SMALL)(x, sigma, basis, counted))


@functools.cache
def _compiled(method: str, small: bool) -> Callable[..., Fitted]:
    return (hasty_jit if small else jax.jit)(promoting(functools.partial(_program, method)))


def _program(method: str, x: Array, sigma: Array, basis: Array, counted: Array) -> Fitted:
    """A rule fits a few numbers, then treats each value alone. Each adds a term to the diagonal."""

    covariates = basis[:, 1:] if basis.shape[1] > 1 else None

    def prior_of(x: Array) -> tuple[Any, Any]:
        found = moments = METHODS[method](x, sigma, covariates=covariates)
        if METHODS[method] is not METHODS[DEFAULT]:
            moments = METHODS[DEFAULT](lax.stop_gradient(x), sigma, covariates=covariates)
        prior: Any = found.prior_variance
        if method == "mixture":
            prior = shrinkers.mixture_prior(x - found.target, sigma)
        return (found.target @ basis, prior), moments.prior_variance

    def shrink(x: Array, coefficients: Array, prior: Any) -> Array:
        line = basis @ coefficients
        if method == "mixture":
            return line + shrinkers.posterior_mean(x - line, sigma, *prior)
        return shrinkers.normal_bayes(x, sigma, prior, target=line)

    fitted, pull, moment_variance = jax.vjp(prior_of, x, has_aux=True)
    coefficients, prior = fitted
    numbers, unravel = ravel_pytree(fitted)
    estimate, push = jax.linearize(lambda x, n: shrink(x, *unravel(n)), x, numbers)
    slope = push(jnp.ones_like(x), jnp.zeros_like(numbers))

    def add_term(index: Array, diagonal: Array) -> Array:
        one = (jnp.arange(numbers.size) == index).astype(x.dtype)
        return diagonal + push(jnp.zeros_like(x), one) * pull(unravel(one))[0]

    diagonal = lax.fori_loop(0, counted * numbers.size, add_term, slope)
    mean = 0.0
    if method == "mixture":
        mean = prior.weights @ prior.atoms
        prior = prior.weights @ ((prior.atoms - mean) ** 2 + prior.widths**2)
    return Fitted(estimate, slope, coefficients, mean, prior, moment_variance, diagonal)
