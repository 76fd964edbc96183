"""Run a stack of experiments, with a case for each shrinker and for each pair of them."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstein._simulation.engine.moments import LANES
from jaxstein._simulation.engine.monitor import Monitor
from jaxstein._simulation.engine.simulate import simulate
from jaxstein._simulation.engine.spread import Loss
from jaxstein._simulation.engine.summary import Summary
from jaxstein._simulation.experiment import Experiment
from jaxstein._simulation.replication import Replication, noise_controls
from jaxstein._simulation.scale import may_jump, noise_scale
from jaxstein._simulation.values import lapses
from jaxstein._studies.stacks import Packing, Stack
from jaxstein._tracing.constants import promoting

_MOST_COLUMNS = 7


class Outcome(NamedTuple):
    """One setting's results, each as [shrinkers and then `pairs`, entries of the statistic]."""

    value: np.ndarray
    stderr: np.ndarray
    replications: np.ndarray
    failures: np.ndarray
    heavy_tailed: np.ndarray
    below: np.ndarray  # How often the first of a pair scored less than the second.
    above: np.ndarray


def pairs(count: int) -> list[tuple[int, int]]:
    return list(itertools.combinations(range(count), 2))


def overhead(experiment: Experiment) -> int:
    """Roughly the bytes that the engine holds for one setting's cases."""
    count = len(experiment.replication.formulas)
    return 16 * LANES * _MOST_COLUMNS * experiment.replication.entries * count * (count + 1) // 2


def run(
    stack: Stack, *, controls: bool, key: Any, limit: int | None, tolerance: Any, monitor: Monitor
) -> tuple[list[Outcome], str]:
    """Each experiment's outcome, and the device. `tolerance` does not bind the pairs."""
    first, *_ = experiments = list(stack.experiments.values())
    count = len(first.replication.formulas)
    if tolerance is not None:
        tolerance = np.repeat([float(tolerance), np.inf], [count, len(pairs(count))])[:, None]

    def attempt(replication: Replication) -> Summary:
        columns = _Columns(replication, stack.packing, controls and first.normal)
        return simulate(
            *(columns, stack.shared),
            **first.draws,
            key=key,
            replications=limit,
            tolerance=tolerance,
            controls=tuple(map(tuple, np.eye(3 + columns.controls)[3:].tolist())),
            loss=_known(stack),
            settings=stack.stacked,
            monitor=monitor,
        )

    found = attempt(first.replication)
    lapsed = [
        lapses(experiment, key, failures[:count, 0], found.replications)
        for experiment, failures in zip(experiments, found.failures, strict=False)
    ]
    if np.any(lapsed):
        found = attempt(first.replication.without_sure(np.any(lapsed, 0)))
    replications = np.full(found.value.shape, found.replications)
    fields = found.value, found.stderr, replications, found.failures, found.heavy_tailed
    outcomes = map(Outcome, *fields, found.means[1], found.means[2])
    return list(outcomes)[: len(experiments)], found.device


def _known(stack: Stack) -> Loss:
    """For each setting, the padding included, and for each shrinker and pair."""
    experiments = list(stack.experiments.values())
    padding = len(stack.stacked[-1]) - len(experiments)
    scales = np.pad(np.array(list(map(noise_scale, experiments))), (0, padding), "edge")
    jumps = may_jump(experiments[0])
    jumps += [jumps[a] or jumps[b] for a, b in pairs(len(jumps))]
    return Loss(scales[:, None, None], np.array(jumps)[:, None])


@dataclasses.dataclass(frozen=True)
class _Columns:
    """For each case a − b, whether that is below 0, whether above, and then the controls.

    A shrinker alone has b = 0. A pair has the controls of both, so its error is never more than
    theirs together.
    """

    replication: Replication
    packing: Packing
    noise_controls: bool

    @property
    def controls(self) -> int:
        return min(sum(self.replication.sures), 2) + 2 * self.noise_controls

    def __call__(self, params: Any, z: Array, key: Array) -> tuple[Array, ...]:
        return promoting(self._columns)(params, z, key)

    def _columns(self, params: Any, z: Array, key: Array) -> tuple[Array, ...]:
        each, count = self.replication, len(self.replication.formulas)
        draw = each.draw(self.packing.scene(*params), z, key)
        scored = [each.score(index, draw) for index in range(count)]
        cases = np.array([(index, count) for index in range(count)] + pairs(count))

        def sides(parts: list[Any]) -> tuple[Array, Array]:
            table = jnp.stack([*parts, jnp.zeros_like(parts[0])]).reshape(count + 1, -1)
            return table[cases[:, 0]], table[cases[:, 1]]

        a, b = sides([score for score, _ in scored])
        gap_a, gap_b = sides(
            [jnp.zeros_like(s) if sure is None else s - sure for s, sure in scored]
        )
        gaps = [gap_a - gap_b, gap_b][: sum(each.sures)]
        return a - b, a < b, a > b, *gaps, *(noise_controls(draw, z) if self.noise_controls else ())
