"""Smaller programs that jump wherever a large one does."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstein._divergence.continuity.switches import Suspects
from jaxstein._tracing.layout import Layout
from jaxstein._tracing.program import Program, Step, Value, is_reshape
from jaxstein._tracing.shrinker import Bound
from jaxstein._tracing.walker import abstract, trace

_LANES = 4


class Miniature(NamedTuple):
    """A program's elementwise steps alone, on short vectors, with all else as free inputs.

    If it is continuous then so is the program. Its data is some `vectors`, and its parameters are
    the program's `scalars` and then stand-ins for arrays. If `whole`, nothing was left out.
    """

    program: Program
    vectors: int
    scalars: list[int]
    whole: bool


def miniature(suspects: Suspects, count: int) -> Miniature | None:
    """None if something suspect is not elementwise."""
    program, moving = suspects.program, suspects.moving
    local = {step: None for step in program.steps if step.elementwise or _keeps_places(step)}
    inside = {inner for step in local if step.body for inner in step.body.walk()}
    concerned = [*(switch.step for switch in suspects.switches), *suspects.altered]
    if inside.intersection(concerned) or not all(s in local and s.elementwise for s in concerned):
        return None
    if any(map(suspects.needs_context, concerned)):
        return None
    if any(step.body and any(value.complex for value in step.inputs) for step in local):
        return None
    steps = Program((), tuple(local), ())
    affected = steps.reach(value for step in concerned for value in step.inputs)
    leaving = [v for step in program.steps if step not in local for v in step.inputs]
    outputs = [v for v in dict.fromkeys([*leaving, *program.outputs]) if v in steps.makers]
    part = steps.between((), [value for value in outputs if value in affected & moving])
    free = part.free
    data = [value for value in free if value in moving]
    if any(
        root is not v and root in suspects.poles for v in data for root in suspects.signs.roots(v)
    ):
        return None  # What makes a divisor 0 lies outside.
    scalars = [v for v in free if v in program.inputs[count:] and v.shape == ()]
    arrays = [value for value in free if value not in (*data, *scalars)]
    if not all(value.inexact for value in data):
        data, arrays = [v for v in data if v.inexact], arrays + [v for v in data if not v.inexact]
    real = Layout(jax.tree.structure([0] * len(data)), tuple(((_LANES,), v.dtype) for v in data))

    def apply(step: Step, *operands: Any) -> list[Any]:
        if not step.elementwise:
            return [operands[0]]
        if step.body:  # Its rule is fixed to the original shape, and it is trusted.
            return step.body(*operands, apply=apply)
        return step(*(jnp.broadcast_to(operand, (_LANES,)) for operand in operands))

    def fn(*inputs: Any) -> list[Any]:
        split = len(real.leaves)
        vectors = zip(data, real.join(inputs[:split]), strict=True)
        given = [jnp.abs(a) if suspects.signs.never_negative(value) else a for value, a in vectors]
        whole = Program((*data, *scalars, *arrays), part.steps, part.outputs)
        results = [jnp.asarray(a) for a in whole(*given, *inputs[split:], apply=apply)]
        return [
            p(a) * 1.0 for a in results for p in (jnp.real, jnp.imag)[: 1 + jnp.iscomplexobj(a)]
        ]

    if not data or any(step.body and not step.trusted for step in part.steps):
        return None
    lanes = [jax.ShapeDtypeStruct((_LANES,), value.dtype) for value in arrays]
    small, captured = trace(fn, *real.leaves, *map(abstract, scalars), *lanes)
    whole = not arrays and all(step in local for step in program.steps if step.outputs[0] in moving)
    positions = [program.inputs.index(value) - count for value in scalars]
    return None if captured else Miniature(small, len(real.leaves), positions, whole)


def _keeps_places(step: Step) -> bool:
    """Whether the step lines entries up as elementwise steps do, so that it can be left out."""
    if step.name != "broadcast_in_dim" and not is_reshape(step):
        return False
    old: Value = step.inputs[0]
    same_rank = step.name == "broadcast_in_dim" and len(old.shape) == len(step.outputs[0].shape)
    return same_rank or old.size == 1


def shrunken(bound: Bound) -> Bound | None:
    """The same call on a few hundred values, if the function accepts them."""
    layout = bound.shrinker.layout

    def smaller(shape: tuple[int, ...]) -> tuple[int, ...]:
        most = 256 if sum(length > 16 for length in shape) == 1 else 32
        divisors = ([k for k in range(most // 4, most + 1) if n % k == 0] for n in shape)
        return tuple(min(n, max(ks, default=most)) for n, ks in zip(shape, divisors, strict=True))

    arrays = tuple((smaller(shape), dtype) for shape, dtype in layout.arrays)
    if 4 * sum(math.prod(shape) for shape, _ in arrays) > layout.size:
        return None
    try:
        return bound.resized(Layout(layout.tree, arrays))
    except Exception:  # The function is the user's, and may refuse in any way.
        return None
