"""From what searches found to a verdict: a flaw for all parameters, for none, or for some."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstein._divergence.continuity.search import Findings
from jaxstein._divergence.continuity.switches import Suspects
from jaxstein._divergence.continuity.trials import Stage
from jaxstein._tracing.primitives import JUMPING_SEARCH, MOVEMENTS
from jaxstein._tracing.program import Step, Value


@dataclasses.dataclass(frozen=True)
class Flaw:
    """Why the automatic derivative does not give the risk."""

    reason: str
    pooled: int = 1  # How many coordinates stand behind one entry of the switch that jumps.
    jumps: bool = True  # If not, the function is continuous and its derivative is wrong.
    differentiable: bool = True


@dataclasses.dataclass
class Verdict:
    """With a `stage`, the flaw is there only for some parameters, and the stage tells which."""

    flaw: Flaw | None
    stage: Stage | None = None
    doubted: Any = None  # The switches that must be seen to flip harmlessly.
    doubted_steps: Sequence[str] = ()
    cheap: "Verdict | None" = None  # A sufficient test that is light enough to run under `jit`.

    def applies(self, params: Sequence[Any], scales: Any) -> Any:
        assert self.stage
        return _is_bad(self.stage.search(self.stage.arguments(params), scales), self.doubted)


def without_derivative(suspects: Suspects) -> Flaw | None:
    """A flaw that needs no search."""
    for step in suspects.program.walk():
        if step.name == JUMPING_SEARCH and not suspects.moving.isdisjoint(step.inputs):
            reason = f"it is tuned at {step.line}, and the best parameters can jump"
            return Flaw(reason, jumps=False, differentiable=False)
    for step in suspects.program.steps:
        known = step.elementwise or step.name in MOVEMENTS or step.name == "reduce_sum"
        varying = [value for value in step.inputs if value in suspects.moving]
        if not known and any(v.inexact for v in varying) and not _differentiates(step, varying):
            return Flaw(f"{step} has no derivative", jumps=False, differentiable=False)
    return None


def judge(
    original: Suspects,
    stage: Stage,
    params: Sequence[Any],
    scales: np.ndarray,
    local: Verdict | None = None,
    complete: bool = False,
) -> Any:
    """Search a `stage` of the `original` for several parameters, after any `local` verdict.

    With `complete`, give None if a switch never flipped.
    """
    suspects = stage.search.suspects
    found = [stage.search(stage.arguments(params, n, scales[1]), scales) for n in stage.draws]
    found = [findings for findings in jax.device_get(found) if findings.finite]
    if not found:
        return None if complete else Verdict(Flaw("it is not finite on any trial data"))
    flipped, jumped, wrong, _ = (np.any(column, axis=0) for column in zip(*found, strict=True))
    expected = np.array([suspects.should_flip(s.step) for s in suspects.switches], bool)
    if complete and (expected & ~flipped).any() and not jumped.any():
        return None
    # A switch that jumps when taken alone is not cleared by a search that never reaches it.
    lines = local.doubted_steps if local else ()
    names = [str(switch.step) for switch in suspects.switches]
    doubted = jumped | (np.isin(names, lines) & expected)
    doubted |= np.array([switch.step in suspects.joint for switch in suspects.switches], bool)
    bad = [bool(_is_bad(findings, doubted)) for findings in found]
    if not any(bad):
        return Verdict(None)
    blamed = np.flatnonzero(jumped if jumped.any() else doubted & ~flipped)
    if len(blamed) and not (wrong and suspects.altered and not jumped.any()):
        flaw = _jump_at(original, [names[index] for index in blamed])
    else:
        step = (suspects.altered or [switch.step for switch in suspects.switches])[0]
        flaw = Flaw(f"{step} makes the automatic derivative wrong", jumps=False)
    steps = [name for name, doubt in zip(names, doubted, strict=True) if doubt]
    return Verdict(flaw, None if all(bad) else stage, doubted, steps)


def _jump_at(original: Suspects, names: Sequence[str]) -> Flaw:
    steps = [switch.step for switch in original.switches if str(switch.step) in names]
    fewest = min((step.outputs[0].size for step in steps), default=1)
    size = sum(value.size for value in original.program.outputs)
    return Flaw(f"it jumps at {names[0]}", max(1, size // max(1, fewest)))


def _is_bad(findings: Findings, doubted: Any) -> Any:
    return (findings.jumped | (doubted & ~findings.flipped)).any() | findings.wrong


def _differentiates(step: Step, varying: Sequence[Value]) -> bool:
    floats = [p for p, value in enumerate(step.inputs) if value.inexact and value in varying]

    def derivative(*operands: Any) -> Any:
        arrays = [operands[p] for p in floats]
        return jax.jvp(step.varying(operands, floats), arrays, arrays)[0]

    try:
        jax.eval_shape(derivative, *(value.aval for value in step.inputs))
    except (NotImplementedError, ValueError):
        return False
    return True
