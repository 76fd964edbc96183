"""The steps at which a program could jump."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstein._divergence.continuity.signs import Signs
from jaxstein._tracing.primitives import COMPARISONS, DECLARED
from jaxstein._tracing.program import Loop, Program, Step, Value

_STAIRS = COMPARISONS | {"sign", "floor", "ceil", "round", "argmax", "argmin"}
_CONNECTIVES = ("and", "or", "reduce_and", "reduce_or")
_NEED_POSITIVE = ("sqrt", "rsqrt", "log", "log1p", "pow")
_NEED_A_RANGE = ("asin", "acos", "acosh", "atanh")
_FLATTENING = ("max", "min", "clamp", "select_n")
_ROUNDINGS = ("floor", "ceil", "round", "rem", "convert_element_type")
_SELECTIONS = COMPARISONS | {"slice", "dynamic_slice", "gather", "scatter", "scatter-add"}
_NEGLIGIBLE = 1e-6  # A comparison with a number this small is a guard against dividing by 0.

Reader = Callable[[Value], Any]


@dataclasses.dataclass(eq=False)
class Switch:
    """`state(read)` gives arrays that change only where the function could jump at `step`."""

    step: Step
    state: Callable[[Reader], Sequence[Any]]
    ordered: bool = True  # If not, only the set of entries counts.


class Suspects:
    """What in a program calls for a search: switches, and derivatives that a user has altered."""

    def __init__(self, program: Program, count: int) -> None:
        self.program, self.moving = program, program.reach(program.inputs[:count])
        self.discrete: set[Value] = set()
        self.switches: list[Switch] = []
        self.altered: list[Step] = []
        self.poles: set[Value] = set()  # Where these change sign, a divisor passes through 0.
        self.joint: set[Step] = set()  # Conditions on all the data that may mask one another.
        self.signs = Signs(program, self.moving, self.discrete)
        self._scan(program)

    def __bool__(self) -> bool:
        return bool(self.switches or self.altered)

    @functools.cached_property
    def alters(self) -> bool:
        """Whether the derivative may be wrong, or hide jumps too fine to see one at a time."""
        loops = (step for step in self.program.walk() if isinstance(step, Loop))
        inside = {inner for loop in loops for inner in loop.body.walk()}
        steps = [switch.step for switch in self.switches]
        return bool(self.altered) or any(s in inside or s.name in _ROUNDINGS for s in steps)

    def needs_context(self, step: Step) -> bool:
        """Whether a comparison could hold with equality on a whole region, as x == max(x) does."""
        if step in self.joint:
            return True
        equality = step.name in ("eq", "ne")
        if not (equality or (step.name in COMPARISONS and any(map(_is_negligible, step.inputs)))):
            return False
        if equality and self.moving.issuperset(step.inputs):
            return True
        flats = (s.outputs[0] for s in self.program.steps if s.name in _FLATTENING)
        flat = self.program.reach(self.moving.intersection(flats) | self.discrete)
        return not flat.isdisjoint(step.inputs)

    def should_flip(self, step: Step) -> bool:
        """Whether a search that never flips the step has missed something. A guard at 0 has not."""
        guard = step.name in ("eq", "ne") or any(map(_is_negligible, step.inputs))
        return step.name in COMPARISONS and (not guard or self.needs_context(step))

    def _scan(self, program: Program) -> None:
        for step in program.steps:
            if step.trusted or self.moving.isdisjoint(step.outputs):
                continue
            if step.name in ("stop_gradient", "custom_jvp_call") and self._smooth(step):
                self.altered.append(step)
            if step.body:
                self._scan(used_part(step))
            if isinstance(step, Loop) and step.test and step.test.outputs[0] in self.moving:
                self.switches.append(Switch(step, lambda read: [1]))  # Its checksum counts turns.
            elif not step.body:
                self.switches += self._switches(step)

    @functools.cached_property
    def _undefined(self) -> set[Value]:
        """The values that are NaN on a whole region of the data, if any are."""
        found = self.moving.intersection(
            step.outputs[0]
            for step in self.program.walk()
            if step.name in _NEED_A_RANGE
            or (step.name in _NEED_POSITIVE and not self.signs.never_negative(step.inputs[0]))
        )
        bodies = [step.body for step in self.program.walk() if step.body]
        return set().union(*(part.reach(found) for part in (self.program, *bodies)))

    def _is_joint(self, step: Step) -> bool:
        if (
            step.name not in _CONNECTIVES
            or step.outputs[0].size > 1
            or step not in self.program.steps
        ):
            return False
        tests = (s.step.outputs[0] for s in self.switches if self.should_flip(s.step))
        return self.program.reach(tests).issuperset(step.inputs)

    def _smooth(self, step: Step) -> bool:
        """Whether an operand changes continuously with the data."""
        return any(v.inexact and v in self.moving and v not in self.discrete for v in step.inputs)

    def _switches(self, step: Step) -> Iterator[Switch]:
        name, (first, *others), result = step.name, step.inputs, step.outputs[0]
        if name == "is_finite" or (name in ("ne", "eq") and others[0] is first):
            if first in self._undefined:  # Any other test for NaN never flips.
                self.discrete.add(result)
                yield Switch(step, lambda read: [read(result)])
            return
        if not self._smooth(step):
            self.discrete.update(step.outputs)
            # Such as the first k of a sort order, or a rank below k.
            wraps_index = name == "lt" and not first.inexact and others[0].literal == 0
            if self._is_joint(step):
                self.joint.add(step)
                yield Switch(step, lambda read: [read(result)])
            elif name in _SELECTIONS and self.switches and not wraps_index:
                yield Switch(step, lambda read: [read(result)], ordered=result.dtype.kind != "i")
            return
        self.discrete.update(value for value in step.outputs if not value.inexact)
        if name in _STAIRS and not result.complex:
            self.discrete.add(result)
            # abs(x - m) > t is true on both sides of m, so the sign of x - m leads the way there.
            roots = [
                r
                for v in step.inputs
                for r in self.signs.roots(v)
                if name in COMPARISONS and r is not v
            ]
            yield Switch(step, lambda read: [read(result), *(read(r) > 0 for r in roots)])
        elif name in ("top_k", "approx_top_k"):
            if step.outputs[1] in self.program.used:
                for ordered in (False, True):
                    yield Switch(step, lambda read: [read(step.outputs[1])], ordered)
        elif name == "sort" and others:
            yield Switch(step, lambda read: [jnp.argsort(read(first), step.params["dimension"])])
        elif name == "rem":
            yield Switch(step, lambda read: [jnp.trunc(read(first) / read(others[0]))])
        elif name == "tan":
            yield Switch(step, lambda read: [jnp.real(jnp.cos(read(first))) > 0])
        elif name in ("atan2", "bitcast_convert_type") or (
            first.complex and name in ("log", "sqrt")
        ):
            yield Switch(
                step, lambda read: [(jnp.imag if first.complex else jnp.real)(read(first)) > 0]
            )
        elif not result.inexact:
            yield Switch(step, lambda read: [read(result)])
        elif poles := [root for value in _divisors(step) for root in self.signs.roots(value)]:
            self.poles.update(poles)
            yield Switch(step, lambda read: [read(root) > 0 for root in poles])


def used_part(step: Step) -> Program:
    """A body, without the formula of a `custom_divergence`."""
    assert step.body
    outputs = step.body.outputs[: 1 if step.name == DECLARED else None]
    return step.body.between(step.body.inputs, outputs)


def _divisors(step: Step) -> Sequence[Value]:
    inverts = step.name in ("rsqrt", "pow") or (step.name == "integer_pow" and step.params["y"] < 0)
    return step.inputs[1:] if step.name == "div" else step.inputs[:inverts]


def _is_negligible(value: Value) -> bool:
    return value.literal is not None and bool(np.all(np.abs(value.literal) <= _NEGLIGIBLE))
