"""One replication of a risk: draw the data, apply the shrinker, and score it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstein._keys import key_words
from jaxstein._simulation.engine.summary import Controls
from jaxstein._simulation.problems import Redraw
from jaxstein._sure.formula import Care, Formula, Inputs
from jaxstein._sure.noise import Poisson
from jaxstein._tracing.constants import promoting
from jaxstein._tracing.layout import everywhere, flatten, total


def checked(formula: Formula, mean: Any, inputs: Inputs) -> tuple[list[Array], Any, Array]:
    """The mean's leaves (NaN unless usable), any covariance's root, and whether they are usable."""
    leaves = formula.shrinker.layout.split(mean)
    usable = everywhere(formula.usable(leaves, inputs))
    root = jax.tree.map(jnp.linalg.cholesky, getattr(inputs.noise, "covariance", None))
    return [jnp.where(usable, leaf, jnp.nan) for leaf in leaves], root, usable


@jax.custom_jvp
def _without_gradient(means: Any) -> Any:
    return means


@_without_gradient.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError("Counts jump, so a simulated Poisson risk has no gradient in theta.")


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a data set comes about. Its parameters are (truth, any covariance's root, inputs).

    The truth is the mean's leaves or, with a `redraw`, what that captured and the example's mean.
    """

    formula: Formula
    redraw: Redraw | None

    def __call__(
        self, params: Any, z: Array, key: Array
    ) -> tuple[list[Array], list[Array], Inputs]:
        """The mean, the data, and the inputs that go with them."""
        mean, root, inputs = params
        for_noise, for_probes, for_truth = jax.random.split(key, 3)
        if self.redraw:
            captured, example = mean
            mean, inputs = self.redraw(captured, for_truth, (example, inputs))
            mean = checked(self.formula, mean, inputs)[0]
        if isinstance(inputs.noise, Poisson):
            mean = _without_gradient(mean)
        x, inputs = self.formula.sample(mean, root, inputs, z, for_noise)
        return mean, x, inputs._replace(key=key_words(for_probes))


@dataclasses.dataclass(frozen=True)
class Replication:
    """One data set's loss, then its SURE, then controls made of the noise alone."""

    sampling: Sampling
    sure: bool
    noise_controls: bool

    def controls(self) -> Controls:
        count, formula = 1 + self.sure + 2 * self.noise_controls, self.sampling.formula
        rows = [tuple(float(j == i) for j in range(count)) for i in range(1 + self.sure, count)]
        unbiased = not (formula.settings.flaw or formula.plan.smoothing)
        return (((1.0, -1.0) + (0.0,) * (count - 2),) * (self.sure and unbiased)) + tuple(rows)

    def __call__(self, params: Any, z: Array, key: Array) -> tuple[Array, ...]:
        return promoting(self._columns)(params, z, key)

    def _columns(self, params: Any, z: Array, key: Array) -> tuple[Array, ...]:
        formula, (mean, x, inputs) = self.sampling.formula, self.sampling(params, z, key)
        if self.sure:
            terms = formula.terms(x, inputs, Care())
            fitted, sure = terms.mean, lax.stop_gradient(total(terms.each))
        else:
            fitted, sure = formula.shrinker.mean(*x, *inputs.params), z.dtype.type(0)
        loss = total(formula.loss(fitted, mean, inputs))
        columns = list(_reported(loss, sure)[: 1 + self.sure])
        if self.noise_controls:
            columns += [jnp.sum(z**2 - 1), jnp.sum(flatten(mean) * z)]
        return tuple(columns)


@dataclasses.dataclass(frozen=True)
class Errors:
    """One data set's errors, as a vector whose squares add up to the loss."""

    sampling: Sampling

    def __call__(self, params: Any, z: Array, key: Array) -> Array:
        formula, (mean, x, inputs) = self.sampling.formula, promoting(self.sampling)(params, z, key)
        parts = formula.weights(inputs), formula.shrinker.mean(*x, *inputs.params), mean
        return flatten([w**0.5 * (a - b) for w, a, b in zip(*parts, strict=True)])


@jax.custom_jvp
def _reported(loss: Array, sure: Array) -> tuple[Array, Array]:
    """SURE has steps, so it takes the derivative of the loss, which has the same mean."""
    return loss, sure


_reported.defjvp(lambda primals, tangents: (primals, (tangents[0], tangents[0])))
