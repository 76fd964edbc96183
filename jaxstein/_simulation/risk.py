"""The risk of a shrinker, by simulation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxstein._compile import is_traced
from jaxstein._divergence.methods import Method
from jaxstein._simulation.coordinates import decomposed
from jaxstein._simulation.engine.entries import simulate_entries
from jaxstein._simulation.engine.simulate import simulate
from jaxstein._simulation.problems import Problem, Sampler, as_problem, is_random
from jaxstein._simulation.replication import Errors, Replication, Sampling, checked
from jaxstein._simulation.results import Mean, Risk
from jaxstein._simulation.scale import known_loss
from jaxstein._sure.diagnosis import bad_input, bad_shrinker
from jaxstein._sure.evaluate import compiled
from jaxstein._sure.loss import as_operator
from jaxstein._sure.noise import Gaussian, Poisson, noise_model
from jaxstein._sure.request import prepare
from jaxstein._tracing.constants import is_concrete
from jaxstein._tracing.layout import Layout, as_arrays


def risk(
    f: Callable[..., Any],
    theta: Any,
    *args: Any,
    sigma: Any = None,
    noise: Gaussian | Poisson | None = None,
    replications: int | float | None = None,
    tolerance: float | None = None,
    key: Any = 0,
    per_coordinate: bool = False,
    controls: bool = True,
    sure: bool = True,
    method: Method | None = None,
    weights: Any = None,
    operator: Any = None,
    projected: bool = False,
    has_aux: bool = False,
) -> Risk:
    """Simulate E‖f(x, *args) − θ‖² for x = θ + noise, in constant memory and on every core.

    Args:
        f: The estimator. Required parameters named `sigma` and `theta` that `args` leave unfilled
            are given the noise level and, for an oracle, the truth.
        theta: The true mean: an array or a pytree of arrays, or a `Problem`. For a Bayes risk, a
            JAX function that draws one of those for each replication from its parameter `key`.
        replications: How many to run or, with `tolerance`, the most to run.
        tolerance: Run until the standard error is this small. Not under `jit`, `vmap` or `grad`.
        key: A JAX key or an integer. It fixes the noise, whatever the batch size and devices.
        per_coordinate: Whether to give `.coordinates` too. It takes a second pass over the draws.
        controls: Whether to lower the variance by quantities whose mean is known to be 0.
        sure: Whether to average SURE too. Leaving it out saves time where it is not exact.

    The other arguments are those of `sure`.

    >>> found = risk(lambda x: x / 2, jnp.ones(4), sigma=1, replications=10_000)
    >>> round(float(found), 2)
    2.0
    """
    operator = as_operator(operator)

    def with_mean(given: Any) -> tuple[Problem, Any]:
        problem = as_problem(given)
        if not operator:
            return problem, problem.theta
        return problem, as_arrays(operator(jax.tree.map(jnp.asarray, problem.theta)), "theta")

    sampler = Sampler(lambda key: with_mean(theta(key=key))) if is_random(theta) else None
    problem, mean = sampler.example if sampler else with_mean(theta() if callable(theta) else theta)
    layout, model = Layout.of(mean), _noise_model(problem, sigma, noise)
    formula, inputs = prepare(
        *(f, layout, (*problem.args, *args), model),
        method=method,
        weights=weights,
        operator=operator,
        projected=projected,
        has_aux=has_aux,
        repeated=True,
        by_name={"theta": problem.theta},
    )
    if per_coordinate and formula.settings.metric:
        raise ValueError("per_coordinate needs a loss with one weight for each coordinate.")
    leaves, root, usable = compiled(formula, checked)(mean, inputs)
    if is_concrete(usable) and not usable:
        raise ValueError(bad_input(formula, mean, inputs, "theta"))

    sampling = Sampling(
        formula, sampler.redraw(formula, problem, mean, inputs) if sampler else None
    )
    params = (sampler.captured, mean) if sampler else leaves, root, inputs
    replication = Replication(sampling, sure, controls and isinstance(model, Gaussian))
    draws: dict[str, Any] = {
        "size": layout.size if isinstance(model, Gaussian) else 0,
        "dtype": jnp.result_type(*layout.leaves),
        "key": key,
    }
    found = simulate(
        replication,
        params,
        **draws,
        replications=replications,
        tolerance=tolerance,
        controls=replication.controls() if controls else (),
        loss=known_loss(formula, mean, inputs, sure=sure),
    )
    coordinates = None
    if per_coordinate:
        count = int(replications or 0) if tolerance is None else found.replications
        errors = simulate_entries(Errors(sampling), params, **draws, replications=count)
        coordinates = decomposed(errors, layout)
    if is_traced((found, params)):
        alarm = formula.gradient_alarm(params, inputs.flawed)
        coordinates = jax.tree.map(lambda array: array + alarm, coordinates)
        found = dataclasses.replace(found, value=found.value + alarm, means=found.means + alarm)
    elif found.failures == found.replications:
        nearby = [
            leaf + unit / 3
            for leaf, unit in zip(leaves, formula.units(leaves, inputs), strict=True)
        ]
        cause = bad_shrinker(formula, layout.join(nearby), inputs)
        raise ValueError(f"No replication was finite. {cause}")
    return Risk(
        value=found.value,
        stderr=found.stderr,
        loss=Mean(found.means[0], found.stderrs[0]),
        sure=Mean(found.means[1], found.stderrs[1]) if sure else None,
        replications=found.replications,
        failures=found.failures,
        heavy_tailed=found.heavy_tailed,
        coordinates=coordinates,
        method=formula.method(inputs) if sure else None,
        device=found.device,
    )


def _noise_model(problem: Problem, sigma: Any, noise: Any) -> Gaussian | Poisson:
    if problem.sigma is None:
        return noise_model(sigma, noise)
    if sigma is not None or noise is not None:
        raise TypeError("The Problem has its own sigma, so leave out sigma= and noise=.")
    return Gaussian(problem.sigma)
