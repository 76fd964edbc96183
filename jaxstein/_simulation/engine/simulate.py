"""Monte Carlo means of any statistic of standard normal noise."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstein._compile import is_staging, is_traced
from jaxstein._keys import key_words
from jaxstein._simulation.engine import workers
from jaxstein._simulation.engine.loops import run_fixed
from jaxstein._simulation.engine.moments import Moments, centred, merge
from jaxstein._simulation.engine.plan import Plan, Statistic, make_plan
from jaxstein._simulation.engine.summary import Controls, Summary, summarise
from jaxstein._tracing.cache import Cache
from jaxstein._tracing.walker import abstract

_PLANS = Cache(64)
_FIRST_ROUND = 256
_GREATEST_GROWTH = 16
_ENOUGH_TO_JUDGE_TAILS = 1_000_000
_OUT_OF_REACH = 1e14


def simulate(
    statistic: Statistic,
    params: Any,
    *,
    size: int,
    dtype: Any,
    key: Any,
    replications: int | float | None = None,
    tolerance: float | None = None,
    controls: Controls = (),
) -> Summary:
    """Estimate the means of `statistic(params, z, key)`, in constant memory.

    Args:
        statistic: One replication. It gets `size` standard normals of `dtype` and a JAX key that is
            independent of them, and returns a tuple of real scalars, the first being the target.
            It must be hashable, and equal statistics share compiled code.
        params: A pytree of arrays.
        key: A JAX key or an integer. It fixes the noise of each replication and coordinate.
        replications: How many to run or, with `tolerance`, the most to run.
        tolerance: The standard error to reach. Not available under `jit`, `vmap` or `grad`.
            Without `replications`, a run also stops once its tails prove heavy.
        controls: Rows of coefficients over the columns, each a combination whose mean is 0.

    >>> def square(params, z, key):
    ...     return (jnp.sum(z**2),)
    >>> found = simulate(square, (), size=3, dtype=jnp.float32, key=0, replications=10_000)
    >>> bool(abs(found.value - 3) < 4 * found.stderr)
    True
    """
    limit = checked_limit(replications, tolerance)
    if not 0 <= size <= 2**32:
        raise ValueError(f"A replication can have from 0 to 2**32 coordinates, got {size}.")
    words, devices = key_words(key), workers.local_devices()
    plan = plan_for(statistic, params, size, _checked_dtype(dtype), devices[0].platform)
    if any(len(row) != plan.columns for row in controls):
        raise ValueError(f"Each control needs {plan.columns} coefficients, got {controls}.")

    if plan.closes_over_tracers or is_traced((params, words)) or is_staging():
        if limit is None or tolerance is not None:
            raise ValueError(
                "tolerance cannot be used under jit, vmap or grad, where the length of a run must "
                "be known in advance. Pass replications alone."
            )
        if "traced" not in plan.programs:
            pure = functools.partial(_simulate_traced, plan, devices[0].device_kind)
            plan.programs["traced"] = jax.jit(pure, static_argnums=(0, 1))
        return plan.programs["traced"](controls, limit, params, words)

    moments: Moments | None = None
    done, target = 0, limit if limit and tolerance is None else _round_up(_FIRST_ROUND, plan, limit)
    while True:
        more = workers.run(plan, bool(controls), params, words, done, target)
        moments, done = more if moments is None else merge(moments, more), target
        found = summarise(moments, done, controls, plan.dtype, workers.describe(plan, devices), np)
        if tolerance is None or done == limit or _should_stop(found, tolerance, limit):
            return _with_python_scalars(found)
        target = _round_up(_next_target(found, tolerance, limit), plan, limit)


def _simulate_traced(
    plan: Plan, device: str, controls: Controls, replications: int, params: Any, key: jax.Array
) -> Summary:
    moments = centred(run_fixed(plan, bool(controls), replications, params, key), jnp)
    found = summarise(moments, replications, controls, plan.dtype, device, jnp)
    counter = jnp.result_type(int)
    counter = counter if replications <= jnp.iinfo(counter).max else plan.dtype
    return dataclasses.replace(
        found,
        replications=np.asarray(replications, counter),
        failures=found.failures.astype(counter),
    )


def _with_python_scalars(found: Summary) -> Summary:
    return dataclasses.replace(
        found,
        value=np.float64(found.value),
        stderr=np.float64(found.stderr),
        failures=round(found.failures),
        heavy_tailed=bool(found.heavy_tailed),
    )


def _should_stop(found: Summary, tolerance: float, limit: int | None) -> bool:
    if not tolerance < found.stderr < math.inf:
        return True
    return limit is None and found.heavy_tailed and found.replications >= _ENOUGH_TO_JUDGE_TAILS


def _next_target(found: Summary, tolerance: float, limit: int | None) -> float:
    """Aim a little past what the standard error so far suggests, but trust it only so far."""
    needed = found.replications * min(found.stderr / tolerance, _OUT_OF_REACH) ** 2
    if limit is None and needed > _OUT_OF_REACH and found.replications >= _ENOUGH_TO_JUDGE_TAILS:
        raise ValueError(
            f"A tolerance of {tolerance:g} would take about {needed:.0e} replications. "
            "Raise it, or cap the run with replications."
        )
    return min(1.1 * needed, _GREATEST_GROWTH * found.replications)


def _round_up(replications: float, plan: Plan, limit: int | None) -> int:
    whole = plan.batch * math.ceil(replications / plan.batch)
    return min(whole, limit or whole)


def plan_for(statistic: Statistic, params: Any, size: int, dtype: np.dtype, platform: str) -> Plan:
    leaves, tree = jax.tree.flatten(params)
    types = tuple(map(abstract, leaves))
    signature = statistic, tree, types, size, dtype, platform, jnp.result_type(float)
    if plan := _PLANS.get(signature):
        return plan
    plan = make_plan(statistic, jax.tree.unflatten(tree, types), size, dtype, platform)
    return plan if plan.closes_over_tracers else _PLANS.keep(signature, plan)


def _checked_dtype(dtype: Any) -> np.dtype:
    dtype = np.dtype(dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"Noise is drawn in float32 or float64, not {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError("float64 noise needs x64: run inside `with jax.enable_x64(True):`.")
    return dtype


def checked_limit(replications: Any, tolerance: Any) -> int | None:
    if replications is None and tolerance is None:
        raise ValueError("Give replications, or tolerance (the standard error to reach), or both.")
    if tolerance is not None and not 0 < _number("tolerance", tolerance) < math.inf:
        raise ValueError(f"tolerance must be positive and finite, got {tolerance}.")
    if replications is None:
        return None
    count = _number("replications", replications)
    if not 2 <= count < 2**63 or count != int(count):
        raise ValueError(f"replications must be a whole number, at least 2, got {replications}.")
    return int(count)


def _number(name: str, value: Any) -> Any:
    if is_traced(value):
        raise TypeError(f"{name} must be a Python number, not a traced value: make it static.")
    if isinstance(value, np.ndarray | jax.Array) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    return value
