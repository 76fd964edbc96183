"""The risk of a shrinker, by simulation."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxstein._compile import is_traced
from jaxstein._divergence.methods import Method
from jaxstein._simulation.engine.monitor import Monitor
from jaxstein._simulation.engine.simulate import simulate
from jaxstein._simulation.engine.spread import Loss
from jaxstein._simulation.engine.stopping import checked_limit
from jaxstein._simulation.engine.summary import Controls, Summary
from jaxstein._simulation.experiment import Experiment, Options, as_truth, set_up
from jaxstein._simulation.gradients import alarms
from jaxstein._simulation.replication import Replication, Scene, is_unbiased, noise_controls
from jaxstein._simulation.results import Mean, Risk
from jaxstein._simulation.scale import may_jump, noise_scale
from jaxstein._simulation.statistic import shaped
from jaxstein._simulation.values import each_coordinate, each_replication, lapses, require_room
from jaxstein._sure.diagnosis import bad_shrinker
from jaxstein._sure.noise import Gaussian, Noise, Poisson
from jaxstein._tracing.constants import promoting


def risk(
    f: Callable[..., Any],
    theta: Any,
    *args: Any,
    sigma: Any = None,
    noise: Gaussian | Poisson | Noise | None = None,
    replications: int | float | None = None,
    tolerance: float | None = None,
    key: Any = 0,
    statistic: Callable[..., Any] | None = None,
    per_replication: bool = False,
    per_coordinate: bool = False,
    controls: bool = True,
    sure: bool = True,
    method: Method | None = None,
    weights: Any = None,
    operator: Any = None,
    projected: bool = False,
    has_aux: bool = False,
    checkpoint: Any = None,
    progress: bool | None = None,
) -> Risk:
    """Simulate E‖f(x, *args) − θ‖² for x = θ + noise, in constant memory and on every core.

    Args:
        f: The estimator. Required parameters named `sigma` and `theta` that `args` leave unfilled
            are given the noise level and, for an oracle, the truth.
        theta: The true mean: an array or a pytree of arrays, or a `Problem`. For a Bayes risk, a
            JAX function that draws one of those for each replication from its parameter `key`.
        noise: In place of `sigma`, a model as for `sure`, or `Noise(sampler)` for your own.
        replications: How many to run or, with `tolerance`, the most to run.
        tolerance: Run until the standard error is this small. Not under `jit`, `vmap` or `grad`.
        key: A JAX key or an integer. It fixes the noise, whatever the batch size and devices.
        statistic: A JAX function of (estimate, x, theta) to average in place of the squared error.
            It may return an array or a dict, and the result's fields then have that form.
        per_replication: Whether to give `.values` too. It takes a second pass over the draws.
        per_coordinate: Whether to give `.coordinates` too. It takes a second pass over the draws.
        controls: Whether to lower the variance by quantities whose mean is known to be 0.
        sure: Whether to average SURE too. Leaving it out saves time where it is not exact.
        checkpoint: A file in which to keep the run's state, and from which to resume it.
        progress: Whether to show a bar. By default long runs do, on a terminal or in a notebook.

    The other arguments are those of `sure`.

    >>> found = risk(lambda x: x / 2, jnp.ones(4), sigma=1, replications=10_000)
    >>> round(float(found), 2)
    2.0
    """
    limit = checked_limit(replications, tolerance)
    options = Options(
        sigma=sigma,
        noise=noise,
        statistic=statistic,
        per_coordinate=per_coordinate,
        controls=controls,
        sure=sure,
        method=method,
        weights=weights,
        operator=operator,
        projected=projected,
        has_aux=has_aux,
    )
    experiment = set_up({None: f}, as_truth(theta, options), options, args=args, reports_sure=True)
    replication, scene = experiment
    if per_replication:
        require_room(experiment, limit)

    def run(replication: Replication) -> Summary:
        columns = _Columns(replication, bool(controls) and experiment.normal)
        return simulate(
            *(columns, scene),
            **experiment.draws,
            key=key,
            replications=limit,
            tolerance=tolerance,
            controls=columns.controls() if controls else (),
            loss=Loss(noise_scale(experiment), may_jump(experiment)[0], replication.sures[0]),
            monitor=monitor,
        )

    with Monitor(checkpoint, progress) as monitor:
        found = run(replication)
        if not is_traced(found) and lapses(experiment, key, found.failures, found.replications):
            found = run(replication := replication.without_sure(True))
    if not is_traced(found) and np.all(found.failures == found.replications):
        raise ValueError(f"No replication was finite. {_cause(experiment)}")
    count = limit if limit and tolerance is None else found.replications
    coordinates = each_coordinate(experiment, 0, key, count) if per_coordinate else None
    values = each_replication(experiment, key, count)[:, 0] if per_replication else None
    value, means = found.value, found.means
    if replication.differentiable:
        alarm = alarms(experiment, found.failures)
        value, means, values, coordinates = jax.tree.map(
            lambda array: array + alarm, (value, means, values, coordinates)
        )
    form, (sure,) = partial(shaped, replication.statistic), replication.sures
    return Risk(
        value=form(value),
        stderr=form(found.stderr),
        loss=Mean(form(means[0]), form(found.stderrs[0])),
        sure=Mean(means[1], found.stderrs[1]) if sure else None,
        replications=found.replications,
        failures=form(found.failures),
        heavy_tailed=form(found.heavy_tailed),
        values=None if values is None else form(values),
        coordinates=coordinates,
        method=replication.formulas[0].method(scene.inputs[0]) if sure else None,
        device=found.device,
    )


@dataclasses.dataclass(frozen=True)
class _Columns:
    """One data set's loss, then any SURE, then any controls made of the noise alone."""

    replication: Replication
    noise_controls: bool

    def controls(self) -> Controls:
        (sure,), (formula,) = self.replication.sures, self.replication.formulas
        unit = np.eye(1 + sure + 2 * self.noise_controls)
        rows = [unit[0] - unit[1]] if sure and is_unbiased(formula) else []
        return tuple(tuple(row.tolist()) for row in [*rows, *unit[1 + sure :]])

    def __call__(self, scene: Scene, z: Array, key: Array) -> tuple[Array, ...]:
        return promoting(self._columns)(scene, z, key)

    def _columns(self, scene: Scene, z: Array, key: Array) -> tuple[Array, ...]:
        draw = self.replication.draw(scene, z, key)
        loss, sure = self.replication.score(0, draw)
        columns = [loss] if sure is None else _reported(loss, sure)
        return *columns, *(noise_controls(draw, z) if self.noise_controls else ())


@jax.custom_jvp
def _reported(loss: Array, sure: Array) -> tuple[Array, Array]:
    """SURE has steps, so it takes the derivative of the loss, which has the same mean."""
    return loss, sure


_reported.defjvp(lambda primals, tangents: (primals, (tangents[0], tangents[0])))


def _cause(experiment: Experiment) -> str:
    replication, scene = experiment
    (formula,), (inputs,), layout = replication.formulas, scene.inputs, replication.layout
    leaves = layout.split(scene.mean)
    nearby = [a + unit / 3 for a, unit in zip(leaves, formula.units(leaves, inputs), strict=True)]
    cause = bad_shrinker(formula, layout.join(nearby), inputs)
    return cause + " Check the statistic too." * bool(replication.statistic)
