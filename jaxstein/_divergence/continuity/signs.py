"""What the way that a value is made says about its sign."""

import functools

import numpy as np

from jaxstein._tracing.primitives import MOVEMENTS
from jaxstein._tracing.program import Program, Value

_KEEP_ZEROS = ("abs", "neg", "square", "sqrt", "integer_pow", "mul", "convert_element_type")
# Steps that are never negative unless one of the operands that the slice picks is.
_KEEP_SIGNS = MOVEMENTS | {
    **dict.fromkeys(("add", "mul", "div", "min", "sort", "reduce_sum"), slice(None)),
    **dict.fromkeys(("reduce_max", "convert_element_type", "integer_pow"), slice(None)),
    "select_n": slice(1, None),
    "scatter-add": slice(0, 3, 2),
}


class Signs:
    """The values in `moving` depend on the data, and those in `discrete` do so only in steps."""

    def __init__(self, program: Program, moving: set[Value], discrete: set[Value]) -> None:
        self.program, self.moving, self.discrete = program, moving, discrete
        self.roots = functools.cache(self._roots)
        self.never_negative = functools.cache(self._never_negative)

    def _roots(self, value: Value) -> list[Value]:
        """The values that change sign where `value` passes through 0."""
        if value not in self.moving or value in self.discrete or value.complex:
            return []
        if step := self.program.makers.get(value):
            # A guard, as in x / (abs(x) + 1e-12), leaves a rise that may be as steep as a jump.
            guards = step.name in ("add", "max", "clamp") or step.trusted
            guarded = guards and len(self.moving.intersection(step.inputs)) == 1
            single = (
                step.name in ("reduce_sum", "broadcast_in_dim", "reshape")
                and step.inputs[0].size <= value.size
            )
            if (
                single
                or step.name in _KEEP_ZEROS
                or (guarded and (step.trusted or self.never_negative(value)))
            ):
                return list({root: 0 for operand in step.inputs for root in self.roots(operand)})
        return [] if self.never_negative(value) else [value]

    def _never_negative(self, value: Value) -> bool:
        """Judged by how the value is made. A parameter is taken to be positive."""
        if value.literal is not None:
            return not np.any(np.real(value.literal) < 0)
        if not (step := self.program.makers.get(value)):
            return value not in self.moving
        if step.name in ("abs", "sqrt", "rsqrt", "square", "exp", "logistic"):
            return not value.complex
        if step.name == "integer_pow" and step.params["y"] % 2 == 0:
            return not value.complex
        if step.name in ("mul", "dot_general") and step.inputs[0] is step.inputs[1]:
            return not value.complex and (step.name == "mul" or value.size == 1)
        if step.name == "clamp":
            return any(map(self.never_negative, step.inputs[:2]))
        if step.name == "max":
            return any(map(self.never_negative, step.inputs))
        if step.name == "real" and (product := self.program.makers.get(step.inputs[0])):
            twin = self.program.makers.get(product.inputs[-1])
            conjugates = twin and twin.name == "conj" and twin.inputs[0] is product.inputs[0]
            return product.name == "mul" and bool(conjugates)
        kept = _KEEP_SIGNS.get(step.name)
        return kept is not None and all(map(self.never_negative, step.inputs[kept]))
