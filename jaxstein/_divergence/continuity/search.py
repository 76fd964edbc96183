"""Look for jumps and wrong derivatives along paths through made-up data."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstein._compile import break_even, hasty_jit, under_trace
from jaxstein._divergence.continuity.observing import apply_with_an_end, observe
from jaxstein._divergence.continuity.switches import Suspects
from jaxstein._tracing.layout import flatten, unflatten

_EVALUATIONS = 35  # For each path, roughly.
_PATHS_PER_SWITCH = 32
_BUDGET = 100_000_000  # Of `Program.work`, for one search.
_SCALES = (1.0, 3.0, 0.3, 10.0)


class Findings(NamedTuple):
    flipped: Any  # For each switch.
    jumped: Any  # For each switch.
    wrong: Any  # The derivative disagrees with differences.
    finite: Any  # The function was finite somewhere, so the rest means something.


class _Paths(NamedTuple):
    """Lines (start + t * direction) * scale for t in [0, 1], or rays whose scale grows with t."""

    start: Any
    direction: Any
    scale: Any
    span: Any  # The parts of the range of scales at which a path begins and ends, or NaN.
    switch: Any
    turns: Any  # Random bits, for when a switch flips in both halves.


class Search:
    """`search(params, scales)` is a JAX function. `scales` holds the least, typical and largest."""

    def __init__(self, suspects: Suspects, count: int) -> None:
        self.suspects, self.leaves = suspects, suspects.program.inputs[:count]
        self.size = sum(leaf.size for leaf in self.leaves)
        self.eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in self.leaves)
        self.dtype = jnp.result_type(*(leaf.dtype for leaf in self.leaves))
        switches = max(1, len(suspects.switches))
        affordable = _BUDGET // (_EVALUATIONS * suspects.program.work * switches)
        self.thorough = affordable >= _PATHS_PER_SWITCH
        self.draws = 6 if self.thorough else 2  # The sets of parameters to run it for.
        each = int(np.clip(affordable, 2, _PATHS_PER_SWITCH))
        self._paths = cache(lambda: _paths(each, switches, self.size))
        self._optimised, self._hasty = jax.jit(self._findings), hasty_jit(self._findings)
        runs = break_even(suspects.program) // (_EVALUATIONS * each * switches)
        self._hasty_runs = runs if runs >= self.draws else 0

    def __call__(self, params: Sequence[Any], scales: Any) -> Findings:
        """Most searches run a few times, but one that checks each new parameter runs on and on."""
        run: Any = self._optimised
        if self._hasty_runs > 0 and not under_trace(params):
            run, self._hasty_runs = self._hasty, self._hasty_runs - 1
        return run(self._paths(), list(params), scales)

    def _findings(self, paths: _Paths, params: Sequence[Any], scales: Array) -> Findings:
        def along(path: _Paths) -> Any:
            low, typical, high = jnp.log(scales.astype(self.dtype))
            ends = low + (high - low) * path.span
            ends = jnp.where(jnp.isnan(ends), typical + jnp.log(path.scale), ends)
            flipped = jumped = wrong = finite = jnp.bool(False)
            if self.suspects.switches:
                flipped, jumped, finite = self._jump(path, ends, params, scales[1])
            if self.suspects.alters:
                wrong, finite = self._disagrees(path, ends, params, scales[1] * path.scale)
            return flipped, jumped, wrong, finite

        if self.size * len(paths.switch) <= 2**20:
            flipped, jumped, wrong, finite = jax.vmap(along)(paths)
        else:
            flipped, jumped, wrong, finite = lax.map(along, paths)
        own = paths.switch[:, None] == np.arange(len(self.suspects.switches))[None]
        return Findings(
            jnp.any(own & flipped[:, None], axis=0),
            jnp.any(own & jumped[:, None], axis=0),
            jnp.sum(wrong) >= 2,  # Once may be a kink or a solver's last step in the way.
            jnp.any(finite),
        )

    def _observe(self, params: Sequence[Any], x: Array) -> tuple[Array, Array]:
        inputs = [*unflatten(x, self.leaves), *params]
        outputs, sums = observe(self.suspects.program, self.suspects.switches, inputs, {})
        return flatten(outputs) + jnp.zeros((), self.dtype), sums

    def _jump(self, path: _Paths, ends: Array, params: Sequence[Any], sigma: Array) -> Any:
        """Bisect to a flip of the path's switch; compare the step across it with those beside."""
        halvings, dtype = math.ceil(-math.log2(max(self.eps, 1e-10))) + 5, self.dtype
        ray, scales = ends[1] != ends[0], jnp.exp(ends)

        def point(t: Any, side: Any = 0) -> Array:
            """Along a ray, t is the scale. A step to the `side` is small beside the noise."""
            x = jnp.where(ray, t * path.start, scales[0] * (path.start + t * path.direction))
            heading = jnp.where(ray, x, scales[0] * path.direction)
            width = 1e-3 * sigma / jnp.max(jnp.abs(heading))
            width = jnp.maximum(8 * self.eps, jnp.minimum(width, min(2**-14, 0.02 / self.size)))
            return (x + side * width * heading).astype(dtype)

        def visit(state: Any, turn: Array) -> Any:
            # One loop visits both ends, then midpoints, then four points round the flip.
            low, high, at_low, at_high, outputs = state
            middle = jnp.where(ray & (high > 2 * low), jnp.sqrt(low * high), (low + high) / 2)
            t = jnp.where(turn == 0, low, jnp.where(turn == 1, high, middle))
            side = jnp.where(turn < 2 + halvings, 0, 2 * (turn - 2 - halvings) - 3)
            output, sums = self._observe(params, point(t, side))
            here = sums[path.switch]
            left = (here != at_low) & ((here == at_high) | (path.turns >> (turn % 31) & 1 == 1))
            halving = (turn >= 2) & (turn < 2 + halvings)
            raise_low, drop_high = halving & ~left, halving & left
            return (
                jnp.where(raise_low, middle, low),
                jnp.where(drop_high, middle, high),
                jnp.where(raise_low | (turn == 0), here, at_low),
                jnp.where(drop_high | (turn == 1), here, at_high),
                (*outputs[1:], output),
            ), None

        blank = jax.eval_shape(partial(self._observe, params), path.start.astype(dtype))[0]
        start = (
            *jnp.where(ray, scales, jnp.array([0, 1], dtype)),
            *jnp.zeros(2, jnp.uint32),
            (jnp.zeros_like(blank),) * 4,
        )
        (low, _, at_low, at_high, outputs), _ = lax.scan(visit, start, jnp.arange(halvings + 6))
        before, across, after = jnp.diff(jnp.stack(outputs), axis=0)
        size = jnp.max(jnp.abs(point(low)))
        noise = 50 * self.eps * (size + jnp.max(jnp.abs(outputs[0])))
        # Where rounding forces a wide step, a steep ramp would pass for a small jump.
        noise += jnp.where(~ray & (16 * self.eps * size > 0.01 * sigma), 0.01 * size, 0)
        noise += 4 * jnp.mean(jnp.abs(before - after))
        if any(switch.step.name == "while" for switch in self.suspects.switches):
            noise += 0.01 * sigma + 1e-3 * size  # A loop jumps by about its tolerance.
        excess = jnp.abs(across) - 2 * jnp.maximum(jnp.abs(before), jnp.abs(after))
        finite = jnp.all(jnp.isfinite(excess))
        flipped = (at_low != at_high) & finite
        return flipped, flipped & (jnp.max(excess) > noise), finite

    def _disagrees(self, path: _Paths, ends: Array, params: Sequence[Any], scale: Array) -> Any:
        """Compare differences with derivatives, over two short steps at the noise's scale."""
        x = (scale * (path.start + 0.4 * path.direction)).astype(self.dtype)
        heading = (scale * (path.direction + (ends[1] != ends[0]) * path.start)).astype(self.dtype)
        steps = np.array([2.0**-7, 2.0**-10], self.dtype)

        def at(step: Any) -> tuple[Array, Array]:
            def fn(x: Array) -> Array:
                inputs = [*unflatten(x, self.leaves), *params]
                return flatten(self.suspects.program(*inputs, apply=apply_with_an_end)) + 0 * step

            return jax.jvp(fn, [x + step * heading], [heading])

        values, slopes = (a.reshape(2, 2, -1) for a in jax.vmap(at)(np.append(steps, -steps)))
        gap = jnp.abs((values[0] - values[1]) / (2 * steps[:, None]) - slopes.mean(0)).sum(1)
        slack = jnp.abs(slopes[0] - slopes[1]).sum(1) + 0.01 * jnp.abs(slopes[0]).sum(1)
        slack += 0.01 * jnp.abs(heading).sum()
        slack += 8 * self.eps * (jnp.abs(values[0]).sum(1) + jnp.abs(x).sum()) / steps
        return jnp.all(gap > slack), jnp.all(jnp.isfinite(values))


def _paths(each: int, switches: int, size: int) -> _Paths:
    """Rays meet thresholds at any scale, chords reorder entries, and shifts move the mean."""
    rng, count = np.random.default_rng(0), each * switches
    start, direction = rng.standard_normal((2, count, size), np.float32)
    index = np.arange(count) // switches
    kind, lap = index % 4, index // 4
    ray, shift = kind % 2 == 0, (kind == 3) & (lap % 2 == 0)
    direction[ray], direction[shift] = 0, 6
    start[shift] -= 3
    direction[~ray & ~shift] -= start[~ray & ~shift]
    positive = ray & (kind == 2) & (lap % 2 == 0)  # For functions of positive data.
    start[positive] = np.abs(start[positive])
    span = np.where(ray[:, None], [0.0, 1.0], np.nan)
    elsewhere = ~ray & (lap >= 4)
    span[elsewhere] = rng.random((elsewhere.sum(), 1))
    scale = np.take(_SCALES, lap, mode="wrap")
    turns = rng.integers(2**31, size=count, dtype=np.int32)
    switch = (np.arange(count) % switches).astype(np.int32)
    return _Paths(start, direction, np.float32(scale), np.float32(span), switch, turns)
