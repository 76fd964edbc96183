"""Choose how to get the diagonal of a Jacobian, and carry the choice out."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstein._divergence import differences
from jaxstein._divergence.continuity.verdicts import Flaw
from jaxstein._divergence.dense import by_columns
from jaxstein._divergence.methods import Hutchinson, Jacfwd, Method, Smoothed, Structured
from jaxstein._divergence.probes import by_probes
from jaxstein._divergence.structure.exact import Exact, exact_diagonal
from jaxstein._divergence.structure.terms import Decline
from jaxstein._tracing.constants import Constants, concretely
from jaxstein._tracing.program import Program, Step, Value, is_reshape

_COLOURS = 16
_KINK_STEP = 0.4
_MOST_FUSED = 50  # Steps of a program that is compiled once for each node of a stencil.


class Diagonal(NamedTuple):
    values: list[Array]  # Of the function.
    entries: list[Array]  # They broadcast against the values.
    stderr: Any  # Of the weighted sum of the entries.

    def in_full(self) -> "Diagonal":
        """The same, with an entry for each value."""
        pairs = zip(self.entries, self.values, strict=True)
        return self._replace(entries=[jnp.broadcast_to(a, jnp.shape(b)) for a, b in pairs])


class Probing(NamedTuple):
    """What the methods that are not exact need."""

    key: Array
    units: Sequence[Any]  # Of a step in each coordinate: the noise's standard deviation.
    weights: Sequence[Any] | None  # None if no standard error is wanted.
    flawed: Any = True  # Whether the flaw is there for these parameters.
    kinks: bool = False  # Whether a derivative in the parameters should see kinks move.


@dataclasses.dataclass(eq=False)
class Plan:
    """The derivative's diagonal by `base`, plus what it misses if there is `smoothing`."""

    program: Program
    base: Method | None  # None for a function without a derivative.
    exact: Exact | None
    declined: str | None
    smoothing: Smoothed | None
    captured: Sequence[Any] = ()  # The program's last inputs, which callers do not have.

    @property
    def name(self) -> str:
        return (self.smoothing or self.base or Smoothed()).name

    @cached_property
    def coordinatewise(self) -> bool:
        """Whether each output depends on its own coordinate alone."""
        program, count = self.program, len(self.program.outputs)
        for leaf, output in zip(program.inputs, program.outputs, strict=False):
            moving = program.reach([leaf])
            steps = (step for step in program.steps if not moving.isdisjoint(step.outputs))
            if not all(_keeps_places(step, leaf) for step in steps):
                return False
            if count > 1 and moving.intersection(program.outputs) - {output}:
                return False
        return True

    @property
    def colours(self) -> int:
        return 1 if self.coordinatewise else _COLOURS

    def __call__(self, x: Sequence[Array], params: Sequence[Any], probing: Probing) -> Diagonal:
        found = self._derivative(x, params, probing)
        if probing.kinks:
            found = self._with_kinks(found, x, params, probing)
        if not self.smoothing:
            return found
        stencil = differences.MISSED if self.base else differences.EXTRAPOLATED
        step = self.smoothing.step

        def smoothed() -> Diagonal:
            entries, stderr = self._differences(stencil, step, self.colours, x, params, probing)
            entries = [a + b for a, b in zip(found.entries, entries, strict=True)]
            return Diagonal(found.values, entries, jnp.hypot(found.stderr, stderr))

        if probing.flawed is True:
            return smoothed()
        return lax.cond(probing.flawed, smoothed, found.in_full)

    def _derivative(self, x: Sequence[Array], params: Sequence[Any], probing: Probing) -> Diagonal:
        zero = jnp.zeros((), jnp.result_type(*x))
        if self.exact:
            return Diagonal(*self.exact(x, params), zero)
        if self.base is None:
            return Diagonal(self.program(*x, *params), [jnp.zeros_like(a) for a in x], zero)
        values, linear = jax.linearize(lambda *x: self.program(*x, *params), *x)
        if isinstance(self.base, Hutchinson):
            found = by_probes(linear, x, probing.weights, self.base.probes, probing.key)
            return Diagonal(values, *found)
        assert isinstance(self.base, Jacfwd)
        return Diagonal(values, by_columns(linear, x, self.base.chunk), zero)

    def _differences(
        self,
        stencil: differences.Stencil,
        step: float,
        colours: int,
        x: Sequence[Array],
        params: Sequence[Any],
        probing: Probing,
    ) -> tuple[list[Array], Array]:
        h = [
            (step * unit * jnp.ones((), a.dtype)).astype(a.dtype)
            for unit, a in zip(probing.units, x, strict=True)
        ]
        fused = self.coordinatewise and len(self.program.steps) <= _MOST_FUSED
        response = differences.differenced(stencil, self.program, x, params, h, fused)
        if self.coordinatewise:  # Signs would change nothing.
            return list(response(*map(jnp.ones_like, x))), jnp.zeros((), jnp.result_type(*x))
        return by_probes(response, x, probing.weights, colours, ~probing.key, bool(self.base))

    def _with_kinks(
        self, found: Diagonal, x: Sequence[Array], params: Sequence[Any], probing: Probing
    ) -> Diagonal:
        """The same values, with a derivative in the parameters that is right on average.

        As a kink moves past a coordinate its entry takes a step, which differences can see.
        """
        x, probing = lax.stop_gradient(x), probing._replace(weights=None)
        probing = probing._replace(units=lax.stop_gradient(probing.units))
        if isinstance(self.base, Hutchinson):
            rule, entries = (
                (differences.CENTRAL, 0.25, self.base.probes),
                lax.stop_gradient(found.entries),
            )
        else:
            rule, entries = (differences.MISSED, _KINK_STEP, self.colours), found.entries
        seen, _ = self._differences(*rule, x, params, probing)
        moved = [a + (b - lax.stop_gradient(b)) for a, b in zip(entries, seen, strict=True)]
        return found._replace(entries=moved)


def _keeps_places(step: Step, leaf: Value) -> bool:
    return (step.elementwise or is_reshape(step)) and step.outputs[0].size == leaf.size


def make_plan(
    program: Program,
    constants: Constants,
    method: Method | None,
    flaw: Flaw | None,
    *,
    total_only: bool,
    repeated: bool = False,
) -> Plan:
    """The best method, or the one asked for. If `repeated`, errors average out over many calls."""
    size = sum(value.size for value in program.outputs)
    smoothing = method if isinstance(method, Smoothed) else None
    base = None if smoothing else method
    if flaw and not method:
        # A probe moves a statistic of many coordinates by more than it moves each of them.
        smoothing = Smoothed(min(Smoothed.step, 1.25 * flaw.pooled**-0.25))
    if flaw and not flaw.differentiable:
        return Plan(program, None, None, None, smoothing)
    if base not in (None, Structured()):
        return Plan(program, base, None, None, smoothing)
    try:
        exact = concretely(lambda: exact_diagonal(program, constants, total_only))
    except Decline as decline:
        if base:
            raise ValueError(
                f"js.Structured() does not apply: {decline}. Leave out `method` to have one chosen."
            ) from None
        affordable = size <= 64 or (size <= 2048 and size * program.work <= 2**27)
        if repeated:
            base = Jacfwd() if size <= 8 else Hutchinson(4)
        else:
            base = Jacfwd() if affordable else Hutchinson()
        return Plan(program, base, None, str(decline), smoothing)
    return Plan(program, Structured(), exact, None, smoothing)
