"""Which searches a shrinker needs, and a memory of their verdicts."""

import dataclasses
import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxstein._divergence.continuity.search import Search
from jaxstein._divergence.continuity.stand_ins import miniature, shrunken
from jaxstein._divergence.continuity.switches import Suspects
from jaxstein._divergence.continuity.trials import Stage, is_real, regime
from jaxstein._divergence.continuity.verdicts import Flaw, Verdict, judge, without_derivative
from jaxstein._tracing.cache import Cache
from jaxstein._tracing.constants import Constants, NegativeUnknown, Unknown, concretely, is_concrete
from jaxstein._tracing.shrinker import Bound
from jaxstein._tracing.snapshot import digest

_MOST_SIGNS = 8
_UNKNOWN_SCALES = (1e-10, 1.0, 1e12)


class Survey:
    """Verdicts on one shrinker, remembered for each size of noise and sign of the parameters."""

    def __init__(self, bound: Bound, constants: Constants) -> None:
        self.shrinker, self.constants = bound.shrinker, constants
        self.count = len(self.shrinker.layout.leaves)
        self.suspects = concretely(lambda: Suspects(self.shrinker.mean, self.count))
        self.broken = concretely(lambda: without_derivative(self.suspects))
        self._stages: dict[str, Any] = {}
        self._verdicts = Cache(256)

    def __call__(self, bound: Bound, sigma: float | None) -> tuple[Flaw | None, Any]:
        """The flaw if any, and whether it applies: a bool, or an array if that takes a run."""
        if self.broken or not self.suspects:
            return self.broken, bool(self.broken)
        params = bound.params
        unit = sigma and 10.0 ** round(math.log10(sigma))
        scales = (unit * 1e-3, unit, unit * 1e6) if unit else _UNKNOWN_SCALES
        alike = scales, *map(regime, params)
        verdict = self._recall(alike, lambda: self._survey(bound, np.array(scales)))
        if not verdict.flaw:
            return None, self._if_negative(bound, sigma)
        if not verdict.stage:
            return verdict.flaw, True
        sources = [source for source in verdict.stage.sources if source is not None]
        if all(is_concrete(params[source]) for source in sources):
            key = alike, *(digest(params[source]) for source in sources)
            (applies,) = self._recall(
                key, lambda: [bool(verdict.applies(params, np.array(scales)))]
            )
            return verdict.flaw if applies else None, applies
        if not verdict.cheap or any(isinstance(param, Unknown) for param in params):
            return verdict.flaw, True
        return verdict.flaw, verdict.cheap.applies(jax.lax.stop_gradient(params), np.array(scales))

    def _if_negative(self, bound: Bound, sigma: float | None) -> Any:
        """Whether a traced number, which was taken to be positive, is not and so makes a jump."""
        params, harmful = bound.params, False
        traced = [p for p, a in enumerate(params) if isinstance(a, jax.core.Tracer) and is_real(a)]
        for p in sorted(set(traced) - set(self.shrinker.filled.get("sigma", ())))[:_MOST_SIGNS]:
            others = [
                Unknown(a.shape, a.dtype) if isinstance(a, jax.core.Tracer) else a for a in params
            ]
            others[p] = NegativeUnknown((), params[p].dtype)
            if self(bound._replace(params=others), sigma)[0]:
                harmful |= params[p] < 0
        return harmful

    def _recall(self, key: Hashable, make: Any) -> Any:
        return self._verdicts.get(key) or self._verdicts.keep(key, concretely(make))

    def _survey(self, bound: Bound, scales: np.ndarray) -> Verdict:
        """Try the cheapest stage first."""
        local = verdict = None
        if self._miniature:
            stage, whole = self._miniature
            local = judge(self.suspects, stage, bound.params, scales)
            if not local.flaw or whole:
                return dataclasses.replace(local, cheap=local)
        full = self._stage("full", lambda: self._whole(bound, self.suspects))
        if not full.search.thorough and (stage := self._stage("small", lambda: self._small(bound))):
            verdict = judge(self.suspects, stage, bound.params, scales, local, complete=True)
        verdict = verdict or judge(self.suspects, full, bound.params, scales, local)
        return dataclasses.replace(verdict, cheap=local if local and local.stage else None)

    def _stage(self, name: str, make: Any) -> Any:
        if name not in self._stages:
            self._stages[name] = make()
        return self._stages[name]

    @cached_property
    def _miniature(self) -> tuple[Stage, bool] | None:
        """The elementwise steps alone, and whether they are the whole program."""
        if not (small := miniature(self.suspects, self.count)):
            return None
        spare = len(small.program.inputs) - small.vectors - len(small.scalars)
        search = Search(Suspects(small.program, small.vectors), small.vectors)
        return Stage(search, [*small.scalars, *[None] * spare]), small.whole

    def _small(self, bound: Bound) -> Stage | None:
        if not (small := shrunken(bound)) or not all(map(is_concrete, small.closed_over)):
            return None
        suspects = Suspects(small.shrinker.mean, self.count)
        ours, theirs = ([str(s.step) for s in each.switches] for each in (self.suspects, suspects))
        return self._whole(small, suspects) if set(ours) == set(theirs) else None

    def _whole(self, bound: Bound, suspects: Suspects) -> Stage:
        captured = bound.shrinker.captured
        for value in self.shrinker.mean.inputs[self.count :]:
            if value in self.constants:
                self.constants.read(value)
        fixed = {p: a for p, a in enumerate(bound.params) if p >= captured and is_concrete(a)}
        sources = [None if p in fixed else p for p in range(len(bound.params))]
        return Stage(Search(suspects, self.count), sources, fixed)
