"""How to run a statistic on a platform: the size and layout of its batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxstein._compile import is_traced
from jaxstein._tracing.sums import apply_with_blocked_sums
from jaxstein._tracing.walker import trace

Statistic = Callable[[Any, jax.Array, jax.Array], tuple[Any, ...]]

_CPU_BATCH_VALUES = 2**14  # A few arrays of this size stay in a core's cache.
_CPU_BLOCK = 2**12
_CARD_BATCH_VALUES = 2**24
_CARD_BLOCK = 2**22
_CARD_STEPS = 8
_LONGEST_UNROLLED_SUM = 24
_WORK_PER_NORMAL = 64


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """Replications run `batch` at a time, and `steps` batches fill a block of results."""

    statistic: Statistic
    flattened: Statistic  # The same values, from code that suits the tuned CPU options.
    closes_over_tracers: bool
    columns: int
    size: int
    dtype: np.dtype
    on_cpu: bool
    batch: int
    steps: int
    width: int  # The most values that one replication holds in one array.
    work: int  # Roughly the arithmetic operations in one replication.
    programs: dict[Any, Any] = dataclasses.field(default_factory=dict)  # Freed with the plan.

    @property
    def batch_last(self) -> bool:
        """Whether to vectorise across replications, because one is too short to fill a vector."""
        return self.width <= _LONGEST_UNROLLED_SUM


def make_plan(statistic: Statistic, params: Any, size: int, dtype: np.dtype, platform: str) -> Plan:
    """Trace `statistic` once, and size the batches by what it computes."""

    def precise(*args: Any) -> tuple[Any, ...]:
        with jax.default_matmul_precision("highest"):
            return _checked(statistic(*args))

    def flattened(*args: Any) -> tuple[Any, ...]:
        return tuple(program(*jax.tree.leaves(args), *captured, apply=apply_with_blocked_sums))

    z, key = jax.ShapeDtypeStruct((size,), dtype), jax.eval_shape(jax.random.key, 0)
    leaves, tree = jax.tree.flatten((params, z, key))
    program, captured = trace(lambda *leaves: precise(*jax.tree.unflatten(tree, leaves)), *leaves)
    random = program.reach(program.inputs[len(leaves) - 2 : len(leaves)])
    width = max(value.size for value in random)

    on_cpu = platform == "cpu"
    values, block = (_CPU_BATCH_VALUES, _CPU_BLOCK) if on_cpu else (_CARD_BATCH_VALUES, _CARD_BLOCK)
    batch = min(_power_of_two_below(values // width), block // 4)
    most_steps = block if on_cpu else _power_of_two_below(_CARD_STEPS * values // (batch * width))
    return Plan(
        statistic=precise,
        flattened=flattened if on_cpu else precise,
        closes_over_tracers=is_traced(captured),
        columns=len(program.outputs),
        size=size,
        dtype=dtype,
        on_cpu=on_cpu,
        batch=batch,
        steps=min(block // batch, most_steps),
        width=width,
        work=program.work + _WORK_PER_NORMAL * (size + 1),
    )


def _checked(columns: Any) -> tuple[Any, ...]:
    if not isinstance(columns, tuple) or not columns:
        raise TypeError(f"The statistic must return a tuple of scalars, got {columns!r}.")
    for kind in map(jax.typeof, columns):
        if kind.shape or kind.dtype.kind == "c":
            raise TypeError(f"The statistic must return real scalars, got {kind.str_short()}.")
    return columns


def _power_of_two_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)
