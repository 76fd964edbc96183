"""An account of how `sure` would treat a shrinker."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxstein._divergence.methods import Hutchinson, Jacfwd
from jaxstein._divergence.plan import Plan
from jaxstein._keywords import checks_keywords
from jaxstein._sure.api import sure
from jaxstein._sure.noise import Gaussian, Poisson, noise_model
from jaxstein._sure.poisson import PoissonFormula
from jaxstein._sure.request import prepare
from jaxstein._tracing.layout import Layout, as_arrays


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The `method` that `sure` uses, the `reasons` for it, and its `cost`. Print it."""

    method: str
    reasons: tuple[str, ...]
    cost: str

    def __repr__(self) -> str:
        reasons = "\n        ".join(self.reasons)
        return f"Method: {self.method}\nWhy:    {reasons}\nCost:   {self.cost}"


@checks_keywords(sure)
def explain(
    f: Callable[..., Any],
    x: Any,
    *args: Any,
    sigma: Any = None,
    noise: Gaussian | Poisson | None = None,
    **options: Any,
) -> Explanation:
    """Say which method `sure` takes with the same arguments, why, and at what cost.

    A reason names the line of your code that jumps, or at which the structure was lost.

    >>> print(explain(lambda x: x / 2, [1.0, 2.0], sigma=1))
    Method: structured
    Why:    No jump was found, and the automatic derivative holds.
            The Jacobian's structure could be followed through every step.
    Cost:   a few evaluations of the shrinker; exact
    """
    layout = Layout.of(as_arrays(x, "The data"))
    formula, inputs = prepare(f, layout, args, noise_model(sigma, noise), **options)
    plan, flaw, forced = formula.main_plan(inputs), formula.settings.flaw, formula.settings.method
    if isinstance(formula, PoissonFormula):
        return _of_counts(formula)
    reasons = ["No jump was found, and the automatic derivative holds."]
    if flaw:
        when = "" if inputs.flawed is None else " for some parameters"
        reasons = [f"Stein's identity does not apply as it stands{when}: {flaw.reason}."]
    if forced:
        reasons.append(f"{forced} was asked for.")
    if plan.exact:
        reasons.append("The Jacobian's structure could be followed through every step.")
    elif plan.declined:
        reasons.append(f"The Jacobian's structure was lost: {plan.declined}.")
    return Explanation(plan.name, tuple(reasons), _cost(plan, layout.size))


def _cost(plan: Plan, size: int) -> str:
    parts, accuracy = [], "exact"
    if isinstance(plan.base, Hutchinson):
        parts, accuracy = [f"{plan.base.probes} derivatives and their repeats"], "unbiased"
    elif isinstance(plan.base, Jacfwd):
        parts = [f"{size} derivatives, {plan.base.chunk} at a time"]
    elif plan.base:
        parts = ["a few evaluations of the shrinker"]
    if plan.smoothing:
        parts.append(f"{5 * min(size, plan.colours)} evaluations at nearby data")
        accuracy = f"slightly biased, by a step of {plan.smoothing.step:.2g} sigma"
    return f"{', and '.join(parts)}; {accuracy}"


def _of_counts(formula: PoissonFormula) -> Explanation:
    how = formula.lowering
    if isinstance(how, Hutchinson):
        cost = f"{3 * how.probes} evaluations of the shrinker; unbiased"
    else:
        count = formula.shrinker.layout.size if isinstance(how, Jacfwd) else 1
        cost = f"{count + 1} evaluations of the shrinker; exact"
    reach = "its own count alone" if formula.plan.coordinatewise else "other counts too"
    reasons = "Hudson's identity lowers each count by 1.", f"Each estimate depends on {reach}."
    return Explanation(how.name, reasons, cost)
