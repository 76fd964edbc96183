"""What every risk estimate has in common: its static settings, its inputs and its terms."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstein._divergence import degenerate
from jaxstein._divergence.continuity.verdicts import Flaw
from jaxstein._divergence.hashing import checksum
from jaxstein._divergence.methods import Hutchinson, Method
from jaxstein._divergence.plan import Diagonal, Plan, Probing, make_plan
from jaxstein._tracing.constants import Constants, concretely
from jaxstein._tracing.layout import floats, total
from jaxstein._tracing.program import Program
from jaxstein._tracing.shrinker import Shrinker
from jaxstein._tracing.walker import abstract, trace


class Settings(NamedTuple):
    """Everything but the shrinker that decides what is compiled."""

    noise: Any  # The model's pytree structure.
    weighted: bool  # By coordinate, through the weights or the noise.
    metric: Shrinker | None  # The loss's Q, unless it is diagonal.
    method: Method | None
    flaw: Flaw | None
    per_coordinate: bool = False
    repeated: bool = False  # In a simulation.


class Inputs(NamedTuple):
    """The arrays that a formula takes beside the data."""

    params: list[Any]
    noise: Any
    weights: Any
    metric: list[Any]
    key: Any
    flawed: Any  # None unless the flaw depends on parameters that a trace hides.


def arrays(inputs: Inputs, more: Any = None) -> list[Any]:
    return jax.tree.leaves((inputs._replace(key=None, flawed=None), more))


class Care(NamedTuple):
    """What an evaluation should take trouble over."""

    limits: bool = False  # The data may be on a kink or a removable NaN.
    kinks: bool = False  # The result is for a derivative in parameters that move a kink.
    fresh: bool = False  # The result is for a derivative, so probes follow the parameters too.


class Terms(NamedTuple):
    each: list[Array]  # Each coordinate's share of the result.
    mean: list[Array]
    diagonal: list[Array]
    stderr: Any


@dataclasses.dataclass(eq=False)
class Formula:
    """The divergence of a shrinker. Subclasses turn it into a risk estimate."""

    shrinker: Shrinker
    constants: Constants
    settings: Settings
    memory: dict[Any, Any] = dataclasses.field(default_factory=dict)  # Plans and compiled code.

    @cached_property
    def plan(self) -> Plan:
        """For the shrinker's own Jacobian."""
        uniform = not (self.settings.weighted or self.settings.per_coordinate)
        return self._plan_for(self.shrinker.mean, uniform)

    @property
    def derivative_method(self) -> Method | None:
        return self.settings.method

    def minds_kinks(self, inputs: Inputs) -> bool:
        """Whether the result is precise enough for the side taken at a kink to show."""
        return not isinstance(self.plan.base, Hutchinson) and (
            not self.plan.smoothing or inputs.flawed is not None
        )

    def method(self, inputs: Inputs) -> str:
        return self.main_plan(inputs).name

    def gradient_alarm(self, arrays: Any, flawed: Any) -> Any:
        """A zero to add to a result. Its derivative in `arrays` is an error if there is a flaw."""
        flaw = self.settings.flaw
        return alarm(f"this shrinker: {flaw.reason}", flawed, floats(arrays)) if flaw else 0

    def main_plan(self, inputs: Inputs) -> Plan:
        """The plan on which the result rests."""
        return self.plan

    def derived_plan(
        self, fn: Callable[..., list[Array]], inputs: Inputs, more: Any, total_only: bool
    ) -> Plan:
        """A plan for `fn(x, inputs, more)`, whose parameters are `arrays(inputs, more)`."""
        like = jax.tree.map(abstract, (inputs._replace(key=None, flawed=None), more))
        leaves, tree = jax.tree.flatten(like)
        if (key := (fn, tree, *leaves)) not in self.memory:
            count = len(self.shrinker.layout.leaves)

            def flat(*given: Any) -> list[Array]:
                return fn(given[:count], *jax.tree.unflatten(tree, given[count:]))

            program, captured = concretely(
                lambda: trace(flat, *self.shrinker.layout.leaves, *leaves)
            )
            named, _ = jax.tree.unflatten(tree, program.inputs[count : count + len(leaves)])
            from_metric = (
                named.metric[self.settings.metric.captured :] if self.settings.metric else []
            )
            self.constants.stand_for(named.params[self.shrinker.captured :] + from_metric)
            plan = self._plan_for(program, total_only)
            self.memory[key] = dataclasses.replace(plan, captured=captured)
        return self.memory[key]

    def _plan_for(self, program: Program, total_only: bool) -> Plan:
        how = self.settings
        return make_plan(
            *(program, self.constants, self.derivative_method, how.flaw),
            total_only=total_only,
            repeated=how.repeated,
        )

    def units(self, x: Sequence[Array], inputs: Inputs) -> list[Any]:
        """For each leaf, the scale on which differences are taken."""
        if self.settings.method:
            return [1.0] * len(x)
        sizes = (lax.stop_gradient(jnp.mean(jnp.abs(leaf))) for leaf in x)
        return [
            jnp.where(size > 0, size, 1) * (0.02 if self.settings.flaw else 1) for size in sizes
        ]

    def usable(self, x: Sequence[Array], inputs: Inputs) -> list[Any]:
        """For each coordinate, whether the formula holds there. `trouble` names what does not."""
        return [jnp.isfinite(leaf) for leaf in x]

    def trouble(self, x: Sequence[Any], inputs: Inputs) -> str:
        return "The data cannot be used."

    def terms(self, x: Sequence[Array], inputs: Inputs, care: Care) -> Terms:
        found = self.diagonal(self.plan, x, inputs.params, [1.0] * len(x), inputs, care)
        return Terms(found.entries, found.values, found.entries, found.stderr)

    def sample(
        self, mean: Sequence[Array], root: Any, inputs: Inputs, z: Array, key: Array
    ) -> tuple[list[Array], Inputs]:
        """Data, from standard normals `z` or from `key`, and the inputs that go with it."""
        raise NotImplementedError

    def key(self, x: Sequence[Array], inputs: Inputs, care: Care) -> Array:
        if inputs.key is not None:
            return jnp.asarray(inputs.key)
        return jnp.stack([checksum(x), checksum(floats(inputs.params) if care.fresh else ())])

    def diagonal(
        self,
        plan: Plan,
        x: Sequence[Array],
        params: Sequence[Any],
        weights: Sequence[Any] | None,
        inputs: Inputs,
        care: Care,
    ) -> Diagonal:
        """Carry out a plan, with `weights` for the standard error."""
        units, params = self.units(x, inputs), [*params, *plan.captured]
        probing = Probing(
            self.key(x, inputs, care),
            units,
            None if self.settings.repeated else weights,
            True if inputs.flawed is None else inputs.flawed,
            care.kinks,
        )
        if not care.limits:
            return plan(x, params, probing)

        steps = degenerate.nudges(plan.program, x, units)
        sides = degenerate.either_side(lambda x: plan(x, params, probing).in_full(), x, steps)
        here = plan.program(*lax.stop_gradient([*x, *params]))
        values = jax.tree.map(degenerate.mended, here, sides.values, sides.entries)
        return Diagonal(values, [a.mean(0) for a in sides.entries], sides.stderr.mean())

    def weights(self, inputs: Inputs) -> list[Any]:
        layout = self.shrinker.layout
        if inputs.weights is None:
            return [1.0] * len(layout.leaves)
        return layout.spread(inputs.weights, "weights")

    def weigh(self, errors: Sequence[Array], inputs: Inputs) -> list[Array]:
        """Apply the loss's Q."""
        if metric := self.settings.metric:
            return metric.mean(*errors, *inputs.metric)
        return [weight * error for weight, error in zip(self.weights(inputs), errors, strict=True)]

    def loss(self, a: Sequence[Array], b: Sequence[Array], inputs: Inputs) -> list[Array]:
        """Each coordinate's share of the loss between `a` and `b`."""
        errors = [p - q for p, q in zip(a, b, strict=True)]
        return [e * w for e, w in zip(errors, self.weigh(errors, inputs), strict=True)]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def alarm(reason: str, flawed: Any, arrays: list[Any]) -> Any:
    """A zero whose derivative in `arrays` is NaN where `flawed`, or an error if that is None."""
    return jnp.float32(0)


@alarm.defjvp
def _sound(reason: str, primals: Any, tangents: Any) -> Any:
    if (flawed := primals[0]) is None:
        raise ValueError(f"The gradient would be wrong for {reason}.")
    change = jnp.real(total(tangents[1])).astype(jnp.float32)
    return jnp.float32(0), jnp.where(flawed, jnp.float32(jnp.nan), 0) * change
