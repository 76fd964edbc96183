"""Monte Carlo moments of every entry of an array, on the noise that `simulate` draws."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstein._compile import is_staging, is_traced
from jaxstein._keys import key_words
from jaxstein._simulation.engine import workers
from jaxstein._simulation.engine.loops import advance, evaluate_batch
from jaxstein._simulation.engine.moments import or_one, two_sum
from jaxstein._simulation.engine.plan import Plan
from jaxstein._simulation.engine.simulate import plan_for

_CHUNK_WORK = 2**30  # An eager run returns to Python this often, so that Ctrl-C is felt.


class Entries(NamedTuple):
    """Over the `count` replications that were finite. The moments are central, in `unit`s."""

    count: Any
    mean: Any
    unit: Any
    second: Any
    third: Any
    fourth: Any

    def stderr(self, variance: Any) -> Any:
        """The standard error of the mean of something that has this variance in the sample."""
        return lax.stop_gradient(jnp.sqrt(jnp.maximum(variance, 0) / (self.count - 1)))


@dataclasses.dataclass(frozen=True)
class _Summed:
    """A statistic that does the same work and gives one number, by which to size the batches."""

    vector: Callable[..., Array]

    def __call__(self, *args: Any) -> tuple[Array]:
        return (jnp.sum(self.vector(*args)),)


def simulate_entries(
    vector: Callable[..., Array], params: Any, *, size: int, dtype: Any, key: Any, replications: int
) -> Entries:
    """The moments of `vector(params, z, key)`, with the arguments of `simulate`."""
    plan = plan_for(_Summed(vector), params, size, dtype, workers.local_devices()[0].platform)
    if "entries" not in plan.programs:
        precise = jax.default_matmul_precision("highest")(vector)
        plan.programs["entries"] = (
            jax.jit(functools.partial(_start, plan, precise)),
            jax.jit(functools.partial(_add, plan, precise), static_argnums=0),
        )
    start, add = plan.programs["entries"]
    words, batches = key_words(key), -(-replications // plan.batch)
    if plan.closes_over_tracers or is_traced((params, words)) or is_staging():
        chunk = batches
    else:
        chunk = min(max(_CHUNK_WORK // (plan.work * plan.batch), 1), batches)
    state, end = start(params, words), np.array(divmod(replications, 2**32), np.uint32)
    for _ in range(-(-batches // chunk)):
        state = jax.block_until_ready(add(chunk, params, words, end, state))
    return _central(*state[1:])


def _start(plan: Plan, vector: Any, params: Any, key: Array) -> tuple[Any, ...]:
    """Take an origin and a unit for each entry from the first batch."""
    first = (jnp.zeros((), np.uint32),) * 2
    values = lax.stop_gradient(evaluate_batch(plan, vector, params, key, first))
    kept = jnp.all(jnp.isfinite(values), 1, keepdims=True)
    values = jnp.where(kept, values, 0)
    sums = jnp.zeros((5, values.shape[1]), values.dtype)
    return first, values.sum(0) / or_one(kept.sum()), or_one(jnp.abs(values).max()), sums, sums


def _add(
    plan: Plan, vector: Any, batches: int, params: Any, key: Array, end: Array, state: Any
) -> Any:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(_: Array, state: Any) -> Any:
        first, origin, unit, sums, carries = state
        values = evaluate_batch(plan, vector, params, key, first)
        high, low = advance(first, lax.iota(np.uint32, plan.batch))
        wanted = (high < end[0]) | ((high == end[0]) & (low < end[1]))
        kept = (wanted & jnp.all(jnp.isfinite(values), 1))[:, None]
        scaled = jnp.where(kept, values - origin[None], 0) / unit
        powers = jnp.stack([jnp.sum(kept * scaled**power, 0) for power in range(5)])
        return advance(first, plan.batch), origin, unit, *two_sum(sums, powers + carries)

    return lax.fori_loop(0, batches, add, state)


@jax.jit
def _central(origin: Array, unit: Array, sums: Array, carries: Array) -> Entries:
    count, *powers = sums + carries
    a, b, c, d = (power / count for power in powers)
    third, fourth = c - 3 * a * b + 2 * a**3, d - 4 * a * c + 6 * a**2 * b - 3 * a**4
    return Entries(count[0], origin + unit * a, unit, b - a**2, third, fourth)
