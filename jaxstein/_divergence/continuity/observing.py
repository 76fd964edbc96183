"""Run a program on made-up data, with a checksum of which side of each switch it is on."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxstein._divergence.continuity.switches import Switch, used_part
from jaxstein._divergence.hashing import checksum, scramble
from jaxstein._tracing.primitives import DECLARED
from jaxstein._tracing.program import Loop, Program, Step, Value

_MOST_ITERATIONS = 300  # On made-up data a `while` may never end.


def apply_with_an_end(step: Step, *operands: Any) -> list[Any]:
    """Carry out a program's step with its own derivative rule, and an end to every loop."""
    if not isinstance(step, Loop):
        return step(*operands)

    def advance(turns: Array, inputs: Sequence[Any]) -> Any:
        return turns + 1, step.body(*inputs, apply=apply_with_an_end)

    return step.iterate(operands, advance, 0, lambda turns: turns < _MOST_ITERATIONS)[1]


def observe(
    program: Program, switches: Sequence[Switch], inputs: Sequence[Any], outer: dict[Value, Any]
) -> tuple[list[Any], Array]:
    """The outputs, and a checksum for each switch. `outer` holds the values round a body."""
    known = outer | dict(zip(program.inputs, inputs, strict=True))
    sums = jnp.zeros(len(switches), jnp.uint32)
    own: dict[Switch, Array] = {}

    def apply(step: Step, *operands: Any) -> list[Any]:
        nonlocal sums
        if isinstance(step, Loop):
            (inner, turns), results = _observe_loop(step, switches, operands, known)
            sums += inner
        elif step.body and not step.trusted:
            results, inner = observe(used_part(step), switches, operands, known)
            results, sums, turns = [*results, *[0.0] * (step.name == DECLARED)], sums + inner, 0
        else:
            results, turns = step(*operands), 0
        known.update(zip(step.inputs + step.outputs, [*operands, *results], strict=True))
        for switch in (switch for switch in switches if switch.step is step):
            own[switch] = checksum(switch.state(known.__getitem__), switch.ordered) + turns
        return results

    outputs = program(*inputs, apply=apply)
    return outputs, sums + jnp.array([own.get(s, 0) for s in switches], jnp.uint32)


def _observe_loop(
    loop: Loop, switches: Sequence[Switch], operands: Sequence[Any], known: dict[Value, Any]
) -> Any:
    def advance(extra: tuple[Array, Array], inputs: Sequence[Any]) -> Any:
        outputs, sums = observe(loop.body, switches, inputs, known)
        return (scramble(extra[0] + sums), extra[1] + 1), outputs

    start = jnp.zeros(len(switches), jnp.uint32), jnp.uint32(0)
    return loop.iterate(operands, advance, start, lambda extra: extra[1] < _MOST_ITERATIONS)
