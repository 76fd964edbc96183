"""The parameters with which a search is tried: those of the call, and made-up ones like them."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstein._divergence.continuity.search import Search
from jaxstein._tracing.constants import Unknown, is_concrete
from jaxstein._tracing.primitives import CONTRACTIONS, MOVEMENTS
from jaxstein._tracing.program import Value
from jaxstein._tracing.snapshot import digest


@dataclasses.dataclass
class Stage:
    """A search of the program or a stand-in. `sources` says which parameter feeds each input."""

    search: Search
    sources: Sequence[int | None]
    fixed: dict[int, Any] = dataclasses.field(default_factory=dict)

    @property
    def inputs(self) -> Sequence[Value]:
        return self.search.suspects.program.inputs[len(self.search.leaves) :]

    @cached_property
    def weights(self) -> set[Value]:
        """The inputs that enter a matrix product or a convolution, directly or rearranged."""
        steps, found = list(self.search.suspects.program.walk()), set[Value]()
        for step in reversed(steps):
            rearranges = step.name in MOVEMENTS or step.name == "convert_element_type"
            if step.name in CONTRACTIONS or (rearranges and step.outputs[0] in found):
                found.update(step.inputs)
        return found

    @property
    def draws(self) -> range:
        used = self.search.suspects.program.used
        varied = any(v in used and p not in self.fixed for p, v in enumerate(self.inputs))
        return range(self.search.draws if varied else 1)

    def arguments(self, params: Sequence[Any], draw: int = 0, scale: float | None = None) -> list:
        """The given parameters or, with a `scale`, made-up ones of the same signs."""
        rng, arguments = np.random.default_rng(draw), []
        for index, (value, source) in enumerate(zip(self.inputs, self.sources, strict=True)):
            given = None if source is None else params[source]
            if index in self.fixed:
                given = self.fixed[index]
            elif given is None or (scale is not None and _is_varied(value, given, draw)):
                place = (index + 1) / len(self.inputs)
                given = _made_up(
                    value, rng, draw, place, scale or 1.0, _sign(given), value in self.weights
                )
            # A Python number would have the search compiled a second time.
            arguments.append(np.asarray(given, value.dtype) if np.isscalar(given) else given)
        return arguments


def _sign(param: Any) -> int:
    """-1 for a negative number. Under `jit` a parameter is taken to be positive."""
    if isinstance(param, Unknown):
        return param.sign
    return -1 if is_real(param) and is_concrete(param) and float(param) < 0 else 1


def is_real(param: Any) -> bool:
    scalar = getattr(param, "shape", None) == ()
    return isinstance(param, float) or (scalar and jnp.issubdtype(param.dtype, jnp.floating))


def regime(param: Any) -> Hashable:
    """Numbers of one sign and order of magnitude share a verdict. Whole numbers do not."""
    if getattr(param, "shape", ()) or not is_concrete(param):
        return _sign(param)
    if not is_real(param):
        return digest(param)
    size = abs(float(param))
    return _sign(param), math.floor(math.log10(size)) if 0 < size < math.inf else str(size)


def _is_varied(value: Value, given: Any, draw: int) -> bool:
    """The first draw is of the call itself. Arrays keep their contents in every other draw."""
    if not is_concrete(given):
        return True
    return draw > 0 and (value.shape == () or draw % 2 == 1)


def _made_up(
    value: Value,
    rng: np.random.Generator,
    draw: int,
    place: float,
    unit: float,
    sign: int,
    weights: bool,
) -> Any:
    """A stand-in for the parameter that has a `place` from 0 to 1 among the others.

    Over the draws, numbers rise with their place, fall, are all small and are all large, and the
    later ones are in `unit`s of the noise. Only `weights` of a product have mixed signs.
    """
    shape, dtype = value.shape, value.dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(draw), shape)
    if not value.inexact:
        whole = rng.integers(3 + draw, size=shape) if shape else (1, 0, 2, 3, 5, 8)[draw]
        return np.asarray(whole % 2 if dtype == np.bool else whole, dtype)
    if len(shape) > 1 and weights:
        return np.asarray(rng.normal(0, max(shape) ** -0.5, shape), dtype)
    level = (0.6 + 3 * place, 3.2 - 2.9 * place, 0.4, 5.0, 0.6 + 3 * place, 1.0)[draw]
    spread = 1 + rng.uniform(-1, 1, shape) * (0.1 if value.size == 1 else 0.9)
    return np.asarray(sign * level * spread * (unit if draw >= 3 else 1), dtype)
