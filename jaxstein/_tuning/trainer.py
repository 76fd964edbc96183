"""The compiled parts of `train`: its start, one step, and the held-out score."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstein._sure.formula import Formula, Inputs
from jaxstein._tuning.objective import Objective, Slots
from jaxstein._tuning.stepping import relative_adam, size_of, take_step

_RATE = 0.03  # Of a step, relative to the size of the leaf.
_ZERO_UNIT = 0.1  # Stands for the size of a leaf that starts at 0.


class State(NamedTuple):
    turn: Array
    values: list[Array]
    average: list[Array]  # Of recent values, which is less noisy than the last.
    units: list[Array]
    memory: Any


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Calling it takes one step."""

    slots: Slots
    optimizer: Any
    batch_size: int  # The most examples that are evaluated at once.

    def __call__(
        self, formula: Formula, state: State, batch: Any, inputs: Inputs, factor: Any, raw: Any
    ) -> tuple[State, Array]:
        def mean_sure(values: list[Array]) -> tuple[Array, Array]:
            count = len(jax.tree.leaves(batch)[0])
            turns = state.turn * count + jnp.arange(count)
            each, _ = jax.vmap(partial(self.sure, formula, inputs, values))(batch, turns)
            return each.mean() / (1 if self.optimizer else raw), each.mean()

        slopes, value = jax.grad(mean_sure, has_aux=True)(state.values)
        optimizer = self.optimizer_for(state.units)
        values, memory = take_step(optimizer, state.memory, state.values, slopes, factor)
        share = jnp.maximum(0.02, 9 / (state.turn + 9))
        average = jax.tree.map(
            lambda a, b: (a + share * (b - a)).astype(a.dtype), state.average, values
        )
        return State(state.turn + 1, values, average, state.units, memory), value

    def sure(
        self, formula: Formula, inputs: Inputs, values: list[Array], x: Any, turn: Array
    ) -> tuple[Array, Array]:
        objective = Objective(formula, self.slots, x, inputs).keyed(turn)
        return objective.sure_of(values).value, objective.raw()

    def optimizer_for(self, units: list[Array]) -> Any:
        def sizes(values: list[Array]) -> list[Array]:
            return [jnp.maximum(size_of(a), b / 10) for a, b in zip(values, units, strict=True)]

        return self.optimizer or relative_adam(_RATE, units, sizes)


@dataclasses.dataclass(frozen=True)
class Start:
    trainer: Trainer

    def __call__(self, formula: Formula, values: list[Array]) -> State:
        values = [leaf.astype(leaf.dtype) for leaf in values]  # No longer weakly typed.
        units = [jnp.where(size > 0, size, _ZERO_UNIT) for size in map(size_of, values)]
        memory = self.trainer.optimizer_for(units).init(values)
        return State(jnp.int32(0), values, values, units, memory)


@dataclasses.dataclass(frozen=True)
class Judge:
    """The held-out examples' mean SURE, with the same probes each time, and their raw risk."""

    trainer: Trainer

    def __call__(self, formula: Formula, held: Any, inputs: Inputs, values: list[Array]) -> Any:
        rows = held, -1 - jnp.arange(len(jax.tree.leaves(held)[0]))
        each = lax.map(
            lambda row: self.trainer.sure(formula, inputs, values, *row),
            rows,
            batch_size=self.trainer.batch_size,
        )
        return jax.tree.map(jnp.mean, each)
