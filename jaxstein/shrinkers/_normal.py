"""Fit the prior θᵢ ~ N(mᵢ, A) to values with variances vᵢ, in JAX or in NumPy alike."""

from collections.abc import Callable
from typing import Any

from jaxstein.shrinkers._either import library
from jaxstein.shrinkers._fit import Fit, shrunk
from jaxstein.shrinkers._james_stein import usual_constant
from jaxstein.shrinkers._solvers import least_variance, matching_variance
from jaxstein.shrinkers._targets import Design


class NormalModel:
    """The data less a first guess at m, as a vector `y` in units of the least σ.

    `sigma` and a fixed `target` have the shape of `x`. Without a `target` or a `design`, m is a
    fitted constant. If A was `found` already, the search for it is skipped, and a fit has only its
    first derivative.
    """

    def __init__(
        self, x: Any, sigma: Any, target: Any, design: Design | None, found: Any = None
    ) -> None:
        self.x, self.xp, self.design, self.fixed = x, library(x), design, target is not None
        self.unit = sigma.min()
        self.v = (sigma.ravel() / self.unit) ** 2
        self.start = target.ravel() if self.fixed else self._fitted(x.ravel(), 1 / self.v)
        self.y = (x.ravel() - self.start) / self.unit
        self.found = None if found is None else found / self.unit**2

    def by_moments(self) -> Fit:
        count = self.design.used.sum() if self.design else not self.fixed

        def squares(a: Any, y: Any) -> tuple[Any, Any]:
            w = 1 / (self.v + a)
            weighted = w * (y - self._fitted(y, w))
            return (weighted**2 / w).sum(), (weighted**2).sum()

        a = matching_variance(squares, self.y, usual_constant(self.x, count), self.found)
        return self._at(a, 1 / (self.v + a))

    def by_sure(self, free: float = 1) -> Fit:
        """`free` is the slope of xᵢ − mᵢ in xᵢ that SURE is to allow for."""

        def sure(a: Any) -> tuple[Any, Any]:
            zeta = self.v / (self.v + a)
            misses = (zeta * self._residuals(self._squared(zeta))) ** 2
            slopes = free * zeta**2 - misses / (self.v + a)
            return (misses - 2 * free * self.v * zeta).sum(), 2 * slopes.sum()

        a = self._least(sure)
        return self._at(a, self._squared(self.v / (self.v + a)))

    def by_likelihood(self, restricted: bool = False) -> Fit:
        def deviance(a: Any) -> tuple[Any, Any]:
            w = 1 / (self.v + a)
            squares = w * self._residuals(w) ** 2
            value, slope = (squares + self.xp.log1p(a / self.v)).sum(), (w * (1 - squares)).sum()
            more, fall = self._information(w) if restricted and not self.fixed else (0, 0)
            return value + more, slope - fall

        a = self._least(deviance)
        return self._at(a, 1 / (self.v + a))

    def _squared(self, zeta: Any) -> Any:
        """ζ², raised where one far noisier value would leave a regression undetermined."""
        floor = 64 * self.xp.finfo(zeta.dtype).eps * zeta.max() ** 2 if self.design else 0
        return zeta**2 + floor

    def _fitted(self, y: Any, weights: Any) -> Any:
        """With no design this is one number."""
        if self.design:
            return self.design.fitted(y, weights)
        return 0 if self.fixed else (weights * y).sum() / weights.sum()

    def _residuals(self, weights: Any) -> Any:
        return self.y - self._fitted(self.y, weights)

    def _information(self, w: Any) -> tuple[Any, Any]:
        """The log determinant of the information about m, and how fast it falls with A."""
        if not self.design:
            return self.xp.log(w.sum()), (w**2).sum() / w.sum()
        gram, linalg = self.design.gram(w), self.xp.linalg
        return linalg.slogdet(gram)[1], linalg.solve(gram, self.design.products(w**2)).trace()

    def _least(self, objective: Callable[[Any], tuple[Any, Any]]) -> Any:
        # Past this the weights are nearly equal and no residual is as large as √A.
        return least_variance(objective, self.v.max() + 4 * (self.y**2).sum(), self.found)

    def _at(self, a: Any, weights: Any) -> Fit:
        """Shrink with this A, towards the fit with these weights."""
        target = self.start + self.unit * self._fitted(self.y, weights)
        target = self.xp.broadcast_to(target, self.y.shape).reshape(self.x.shape)
        fit = shrunk(self.x, target, lambda _: (self.v / (self.v + a)).reshape(self.x.shape))
        return fit._replace(prior_variance=a * self.unit**2)
