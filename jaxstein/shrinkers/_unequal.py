"""Rules for unequal variances vᵢ = σᵢ², which shrink each value by its own ζᵢ.

The normal prior θᵢ ~ N(mᵢ, A) gives ζᵢ = vᵢ/(vᵢ + A). Its mean m is a constant that is fitted with
A, or a regression on `covariates` and an intercept, or a fixed `target`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxstein.shrinkers._common import as_reals, capped, noise_level, spread
from jaxstein.shrinkers._fit import Fit, adaptive, shrunk
from jaxstein.shrinkers._james_stein import usual_constant
from jaxstein.shrinkers._solvers import isotonic_blocks, least_variance, matching_variance
from jaxstein.shrinkers._targets import Design


@adaptive
def unequal_moments(
    x: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
) -> Fit:
    """Choose A ≥ 0 so that Σ (xᵢ − mᵢ)²/(vᵢ + A) = k − p − 2, where m has p fitted coefficients.

    The fit has weights 1/(vᵢ + A). This is the moment equation of Fay and Herriot (1979) with the
    constant of James and Stein, so with equal variances it is `grand_mean` or `regression`.

    >>> round(float(unequal_moments.fit(jnp.array([2, 4, 6, 8, 10]), 2.0).prior_variance), 3)
    16.0
    """
    model = _Model(x, sigma, target, covariates)
    constant = usual_constant(model.x, model.design.used.sum() if model.design else target is None)

    def squares(a: Array, y: Array) -> tuple[Array, Array]:
        w = 1 / (model.v + a)
        weighted = w * (y - model.fitted(y, w))
        return jnp.sum(weighted**2 / w), jnp.sum(weighted**2)

    return model.at(matching_variance(squares, model.y, constant), lambda zeta: zeta / model.v)


@adaptive
def unequal_sure(
    x: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
) -> Fit:
    """Choose A and m to minimise SURE, Σ ζᵢ²(xᵢ − mᵢ)² + vᵢ(1 − 2ζᵢ) (Xie, Kou and Brown 2012).

    As k grows it does as well as the best A and m, whether or not the normal prior is true.

    >>> round(float(unequal_sure.fit(jnp.array([2, 4, 6, 8, 10]), 2.0).prior_variance), 3)
    4.0
    """
    model = _Model(x, sigma, target, covariates)

    def sure(a: Array) -> Array:
        zeta = model.zeta(a)
        return jnp.sum((zeta * model.residuals(zeta**2)) ** 2 - 2 * model.v * zeta)

    return model.fit(sure, lambda zeta: zeta**2)


@adaptive
def unequal_grand_mean(x: ArrayLike, sigma: ArrayLike) -> Fit:
    """`unequal_sure` towards the plain mean x̄, whose fit SURE counts (Xie, Kou and Brown 2012).

    >>> round(float(unequal_grand_mean.fit(jnp.array([2, 4, 6, 8, 10]), 2.0).prior_variance), 3)
    6.0
    """
    x = as_reals(x)
    model = _Model(x, sigma, jnp.mean(x), None)

    def sure(a: Array) -> Array:
        zeta = model.zeta(a)
        return jnp.sum((zeta * model.y) ** 2 - 2 * (1 - 1 / x.size) * model.v * zeta)

    return model.fit(sure, jnp.ones_like)


@adaptive
def unequal_likelihood(
    x: ArrayLike,
    sigma: ArrayLike,
    *,
    target: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    restricted: bool = False,
) -> Fit:
    """Choose A and m to maximise the likelihood of xᵢ ~ N(mᵢ, vᵢ + A) (Fay and Herriot 1979).

    With `restricted` it is the likelihood of the residuals (REML), which allows for fitting m.

    >>> round(float(unequal_likelihood.fit(jnp.array([2, 4, 6, 8, 10]), 2.0).prior_variance), 3)
    4.0
    """
    model = _Model(x, sigma, target, covariates)

    def deviance(a: Array) -> Array:
        w = 1 / (model.v + a)
        plain = jnp.sum(w * model.residuals(w) ** 2 + jnp.log1p(a / model.v))
        return plain + model.log_information(w) if restricted else plain

    return model.fit(deviance, lambda zeta: zeta / model.v)


@adaptive
def unequal_monotone(x: ArrayLike, sigma: ArrayLike, *, target: ArrayLike | None = None) -> Fit:
    """Minimise SURE over all ζᵢ in [0, 1] that never fall as vᵢ rises, towards x̄ or a `target`.

    This is the semiparametric rule of Xie, Kou and Brown (2012), an isotonic regression.

    >>> unequal_monotone(jnp.array([2, -2, 5, -5]), jnp.array([1, 1, 3, 3]), target=0).round(1)
    Array([ 1.5, -1.5,  3.2, -3.2], dtype=float32)
    """
    x = as_reals(x)
    sigma = spread(noise_level(sigma), x, "sigma").astype(x.dtype).ravel()
    order, unit = jnp.argsort(sigma), jnp.max(sigma)
    gains = (sigma[order] / unit) ** 2 * (1 - (target is None) / x.size)

    def zeta_of(residual: Array) -> Array:
        costs = (residual.ravel() / unit) ** 2
        ties = jnp.cumsum(jnp.diff(gains, prepend=gains[:1]) > 0)
        blocks = isotonic_blocks(gains, costs[order], ties)
        labels = blocks[jnp.argsort(order)]
        totals = (
            jax.ops.segment_sum(gains, blocks, x.size),
            jax.ops.segment_sum(costs, labels, x.size),
        )
        return capped(*totals)[labels].reshape(x.shape)

    return shrunk(x, jnp.mean(x) if target is None else spread(target, x, "target"), zeta_of)


class _Model:
    """The data less a first guess at m, as a vector `y` in units of the least σ."""

    def __init__(
        self, x: ArrayLike, sigma: ArrayLike, target: ArrayLike | None, covariates: ArrayLike | None
    ) -> None:
        if target is not None and covariates is not None:
            raise TypeError("Give a fixed target or covariates to fit one from, not both.")
        self.x = x = as_reals(x)
        self.fixed = target is not None
        self.design = None if covariates is None else Design.of(covariates, x)
        sigma = spread(noise_level(sigma), x, "sigma").astype(x.dtype).ravel()
        self.unit = jnp.min(sigma)
        self.v = (sigma / self.unit) ** 2
        if target is None:
            self.start = self.fitted(x.ravel(), 1 / self.v)
        else:
            self.start = spread(target, x, "target").ravel()
        self.y = (x.ravel() - self.start) / self.unit

    def zeta(self, a: Array) -> Array:
        return self.v / (self.v + a)

    def fitted(self, y: Array, weights: Array) -> Array:
        if self.fixed:
            return jnp.zeros_like(y)
        if self.design:
            return self.design.fitted(y, weights)
        return jnp.broadcast_to(jnp.average(y, weights=weights), y.shape)

    def residuals(self, weights: Array) -> Array:
        return self.y - self.fitted(self.y, weights)

    def log_information(self, weights: Array) -> Array | float:
        if self.design:
            return jnp.linalg.slogdet(self.design.gram(weights))[1]
        return 0.0 if self.fixed else jnp.log(jnp.sum(weights))

    def fit(self, objective: Callable[[Array], Array], weights: Callable[[Array], Array]) -> Fit:
        """Shrink with the A that minimises `objective`, towards the fit with `weights(ζ)`."""
        # Past this the weights are nearly equal and no residual is as large as √A.
        most = jnp.max(self.v) + 4 * jnp.sum(self.y**2)
        return self.at(least_variance(objective, most), weights)

    def at(self, a: Array, weights: Callable[[Array], Array]) -> Fit:
        zeta, shape = self.zeta(a), self.x.shape
        target = self.start + self.unit * self.fitted(self.y, weights(zeta))
        fit = shrunk(self.x, target.reshape(shape), lambda _: zeta.reshape(shape))
        return fit._replace(prior_variance=a * self.unit**2)
