"""Where the mean of each replication's gradient is not the gradient of the mean."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstein._compile import is_traced
from jaxstein._divergence.continuity.switches import Suspects
from jaxstein._simulation.experiment import Experiment
from jaxstein._simulation.replication import Draw
from jaxstein._sure.formula import alarm
from jaxstein._sure.request import prepare
from jaxstein._sure.sampled import Sampled
from jaxstein._tracing.function import Function
from jaxstein._tracing.layout import floats


def alarms(experiment: Experiment, failures: Any) -> Any:
    """A zero to add to a risk. Where a derivative would be wrong, its own is an error or NaN."""
    replication, scene = experiment
    (formula,), (inputs,), arrays = replication.formulas, scene.inputs, floats(scene)
    found = formula.gradient_alarm(scene, inputs.flawed)
    # Which replications fail changes with the arguments too.
    found += alarm("", jnp.any(failures > 0), arrays)
    if replication.redraw:
        found += _jumping_draws("this random theta", replication.redraw.function, scene.prior)
    if isinstance(noise := inputs.noise, Sampled):
        given = replication.layout.split(scene.mean), noise.sigma, noise.captured
        found += _jumping_draws("this noise", noise.function, jax.tree.leaves(given))
    if replication.statistic:
        found += _jumping_statistic(experiment)
    return found


def _jumping_draws(what: str, sampler: Function, arrays: Sequence[Any]) -> Any:
    """For a sampler that compares its random numbers with `arrays`, as a Bernoulli one does."""
    program, found = sampler.program, 0
    for value, array in zip(program.inputs[1:], arrays, strict=True):
        if is_traced(array) and value.inexact:
            random = program.reach(program.inputs[:1])
            alone = program.between([value, *set(program.inputs) - {value}], program.outputs)
            for step in (switch.step for switch in Suspects(alone, 1).switches):
                if step.outputs[0] in random and step.name not in ("div", "tan"):
                    found += alarm(f"{what}: its draws can jump at {step}", None, [array])
                    break
    return found


def _jumping_statistic(experiment: Experiment) -> Any:
    """Search the statistic for jumps, in the guise of a shrinker."""
    replication, scene = experiment
    layout = replication.layout

    def guise(x: Any, scene: Any) -> Any:
        leaves = layout.split(x)
        entries = replication.score(0, Draw(leaves, leaves, scene))[0]
        weights = np.random.default_rng(0).uniform(1, 2, entries.shape)  # So that none cancel.
        score = jnp.sum(weights.astype(entries.dtype) * entries)
        return layout.join([jnp.full_like(leaf, score) for leaf in leaves])

    noise = scene.inputs[0].noise
    formula, inputs = prepare(guise, layout, [scene], noise, repeated=True)
    if not (flaw := formula.settings.flaw):
        return 0
    return alarm(f"this statistic: {flaw.reason}", inputs.flawed, floats(scene))
