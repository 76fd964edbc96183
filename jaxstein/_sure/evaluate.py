"""Run a formula: quickly at ordinary data, and by taking limits where that fails."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstein._compile import tuned_jit, under_trace
from jaxstein._divergence import degenerate
from jaxstein._sure.diagnosis import bad_input, bad_shrinker
from jaxstein._sure.formula import Care, Formula, Inputs
from jaxstein._sure.results import Sure, Trouble
from jaxstein._tracing.constants import promoting
from jaxstein._tracing.layout import everywhere, floats, total
from jaxstein._tracing.tangents import change_in, is_change, no_change


def evaluate(formula: Formula, x: Any, inputs: Inputs) -> Sure:
    """Eagerly, trouble is an exception that names its cause; under a trace it is a NaN."""
    if under_trace((x, inputs)):
        return compiled(formula, robust)(x, inputs)
    result = compiled(formula, _quickly, tuned_jit)(x, inputs)
    if math.isfinite(result.value):
        return result
    if message := bad_input(formula, x, inputs):
        raise ValueError(message)
    result = compiled(formula, _carefully)(x, inputs)
    if not math.isfinite(result.value):
        raise ValueError(bad_shrinker(formula, x, inputs))
    return result


def compiled(formula: Formula, fn: Callable[..., Any], jit: Any = jax.jit) -> Callable[..., Any]:
    """`fn(formula, ...)`, compiled once for as long as the formula is remembered."""
    if (fn, jit) not in formula.memory:
        formula.memory[fn, jit] = jit(promoting(partial(fn, formula)))
    return formula.memory[fn, jit]


def robust(formula: Formula, x: Any, inputs: Inputs) -> Sure:
    """The result as a pure function, with a derivative that is right or an error."""

    def with_limits(x: Any, inputs: Inputs) -> tuple[Sure, Array]:
        quick = _quickly(formula, x, inputs)
        failed = ~jnp.isfinite(quick.value)

        def again() -> Sure:
            careful = _carefully(formula, x, inputs)
            return jax.tree.map(partial(lax.select, failed), careful, quick)

        return lax.cond(degenerate.anywhere(failed), again, lambda: quick), failed

    @jax.custom_jvp
    def run(x: Any, inputs: Inputs) -> Sure:
        return with_limits(x, inputs)[0]

    def derivative(primals: tuple[Any, Inputs], tangents: tuple[Any, Inputs]) -> tuple[Sure, Sure]:
        program, layout = formula.shrinker.mean, formula.shrinker.layout
        count = len(layout.leaves)
        pairs = zip(program.inputs[count:], tangents[1].params, strict=True)
        changing = [value for value, tangent in pairs if is_change(tangent)]
        care = Care(kinks=degenerate.has_moving_kinks(program, count, changing), fresh=True)

        result, failed = with_limits(*lax.stop_gradient(primals))

        def at(x: Any, inputs: Inputs) -> list[Any]:
            x = layout.split(x)
            steps = degenerate.nudges(program, x, formula.units(x, inputs))
            beside = [a + jnp.where(failed, step, 0) for a, step in zip(x, steps, strict=True)]
            return floats(_result(formula, layout.join(beside), inputs, care))

        guarded = partial(degenerate.without_dead_nans, program=program)
        found = iter(change_in(at, primals, tangents, guarded))
        return result, jax.tree.map(lambda a: next(found) if floats(a) else no_change(a), result)

    run.defjvp(promoting(derivative), symbolic_zeros=True)
    result, alarm = run(x, inputs), formula.gradient_alarm((x, inputs), inputs.flawed)
    return dataclasses.replace(
        result, value=result.value + alarm, divergence=result.divergence + alarm
    )


def _quickly(formula: Formula, x: Any, inputs: Inputs) -> Sure:
    """NaN wherever more care is needed."""
    return _result(formula, x, inputs, Care(), watch_kinks=formula.minds_kinks(inputs))


def _carefully(formula: Formula, x: Any, inputs: Inputs) -> Sure:
    return _result(formula, x, inputs, Care(limits=True))


def _result(
    formula: Formula, x: Any, inputs: Inputs, care: Care, watch_kinks: bool = False
) -> Sure:
    layout = formula.shrinker.layout
    x = layout.split(x)
    each, mean, diagonal, stderr = formula.terms(x, inputs, care)
    usable = formula.usable(x, inputs)
    each = [jnp.where(fine, share, jnp.nan) for fine, share in zip(usable, each, strict=True)]
    ties = degenerate.ties(formula.plan.program, x, inputs.params) if watch_kinks else []
    value = total([*each, *(jnp.where(tied, jnp.nan, each[0].dtype.type(0)) for tied in ties)])
    wrong_method = inputs.flawed is not None and not formula.plan.smoothing
    if wrong_method:
        value = jnp.where(inputs.flawed, jnp.nan, value)

    problem = jnp.int32(Trouble.NONE)
    if care.limits:
        causes = {
            Trouble.NOT_FINITE: ~everywhere([jnp.isfinite(leaf) for leaf in x]),
            Trouble.UNUSABLE: ~everywhere(usable),
            Trouble.JUMPS: wrong_method and inputs.flawed,
            Trouble.NAN: ~jnp.isfinite(value),
        }
        problem = jnp.select(
            list(map(jnp.asarray, causes.values())), list(map(jnp.int32, causes)), problem
        )

    estimate, aux = formula.shrinker.returned(x, inputs.params, mean)
    undecided = inputs.flawed is not None and formula.settings.flaw and not formula.settings.method
    base = formula.main_plan(inputs).base
    return Sure(
        value=value,
        probe_stderr=jnp.asarray(stderr, value.dtype),
        _problem=problem,
        _smoothed=inputs.flawed if undecided else None,
        _method=base.name if undecided and base else formula.method(inputs),
        estimate=estimate,
        divergence=total([_sum(entries, leaf) for entries, leaf in zip(diagonal, x, strict=True)]),
        map=layout.total(each) if formula.settings.per_coordinate else None,
        aux=aux,
    )


def _sum(entries: Any, leaf: Array) -> Array:
    """The sum of `entries` broadcast against `leaf`."""
    return jnp.sum(entries).astype(leaf.dtype) * float(leaf.size // max(1, jnp.size(entries)))
