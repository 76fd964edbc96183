"""A result in plain words."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxstein._tables.units import counted, listed

if TYPE_CHECKING:
    from jaxstein._tables.results import Shrunk


def summarise(result: "Shrunk") -> str:
    working = result._working
    parts = [working.refusal] if working.refusal else [_shrinkage(result), _gain(result)]
    parts += [*_score(result), *working.units.notes, *_marked(result), *_trend(result)]
    if not working.refusal:
        parts.append(
            f"The {100 * result.level:g}% intervals hold the true value for that share of units. "
            "Both this coverage and the gain hold on average over units, not for each one: a unit "
            "that truly is exceptional is pulled in too far. They do not single out any one unit."
        )
    return "\n".join(textwrap.fill(part, 100, subsequent_indent="  ") for part in parts)


def _shrinkage(result: "Shrunk") -> str:
    units, used, _, terms = result._working[:4]
    weights = np.asarray(result.weight)[used]
    target = f"a regression on {listed(terms[1:])}"
    if len(terms) == 1:
        target = f"{np.asarray(result.target)[used][0]:.5g}"
    kept = f"{weights.mean():.0%} of its distance from the target"
    if (least := f"{weights.min():.0%}") != (most := f"{weights.max():.0%}"):
        kept += f" (from {least} to {most})"
    spread = (
        f"The true values spread about the target with a standard deviation of about "
        f"{result.prior_variance**0.5:.4g} (variance {result.prior_variance:.4g}"
        f"{', on the arcsine scale' * (units.scale == 'arcsine')})."
    )
    if result.prior_variance == 0:
        spread = (
            "The units differ no more than noise alone would make them, so each is set to the "
            "target. That does not show them to be equal: the intervals allow for a real spread."
        )
    return (
        f"Shrunk {counted(used.sum(), 'unit')} towards {target}, by the method {result.method}. "
        f"On average a unit keeps {kept}, and {1 - weights.mean():.0%} is shrunk away. {spread}"
    )


def _gain(result: "Shrunk") -> str:
    working = result._working
    raw = np.sum(working.units.stderr[working.used] ** 2)
    figures = f"total squared error {result.sure:.4g} by SURE, against {raw:.4g}"
    figures += ", on the arcsine scale" * (working.units.scale == "arcsine")
    if 0 < result.sure < raw:
        gain, source = 1 - result.sure / raw, figures
    else:
        gain = 1 - working.expected / raw
        source = f"by the fitted model, as SURE is too noisy here: {figures}"
    amount = f"{gain:.0%} less squared error than" if gain > 0 else "none over"
    return f"Estimated gain: {amount} the raw averages ({source})."


def _score(result: "Shrunk") -> Iterator[str]:
    if (truth := result._working.units.truth) is None:
        return
    table = np.array([result.raw, result.estimate, result.lower, result.upper]) - truth
    raw, shrunk, lower, upper = table[:, ~np.isnan(table).any(0)]
    if not raw.size:
        yield "No unit has both an estimate and a truth to score it by."
        return
    yield (
        f"Against the truth for {counted(raw.size, 'unit')}: total squared error {raw @ raw:.4g} "
        f"raw and {shrunk @ shrunk:.4g} shrunk. Shrinking came closer for "
        f"{np.sum(abs(shrunk) < abs(raw)):,}, and the interval held the truth for "
        f"{np.sum((lower <= 0) & (upper >= 0)):,}."
    )


def _marked(result: "Shrunk") -> Iterator[str]:
    notes = np.asarray(result.note)
    for note in filter(None, dict.fromkeys(notes)):
        count, names = np.sum(notes == note), result._working.units.named(notes == note)
        yield f'{counted(count, "unit")} marked "{note}": {names}.'


def _trend(result: "Shrunk") -> Iterator[str]:
    if score := result._working.trend:
        yield (
            f"Units with less data lie {'above' if score > 0 else 'below'} the others "
            f"(z = {score:.1f}). The intervals allow for that. For the estimates to do so too, add "
            "a covariate that explains it, such as the logarithm of a unit's size."
        )
