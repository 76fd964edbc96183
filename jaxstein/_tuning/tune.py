"""`tune`: from the arguments of the call to a procedure and its result."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxstein._compile import plainly_tuned_jit, under_trace
from jaxstein._divergence.methods import Method
from jaxstein._keywords import checks_keywords
from jaxstein._sure.evaluate import compiled, evaluate
from jaxstein._sure.noise import Gaussian, Poisson, noise_model
from jaxstein._sure.request import Request
from jaxstein._tracing.constants import is_concrete
from jaxstein._tracing.layout import Layout, as_arrays
from jaxstein._tuning.objective import Slots, prepare_open
from jaxstein._tuning.parameters import Box, Parameters
from jaxstein._tuning.procedure import Procedure
from jaxstein._tuning.results import Tuned
from jaxstein._tuning.searches import Descent, Grid, LinearSolve, Scan, Search
from jaxstein._tuning.traits import Traits

_FEW = 4  # Parameters that are scanned although a gradient could be followed.
_MOST_SCANNED = 64
_MOST_SOLVED = 256
_MOST_CANDIDATES = 10**7


@checks_keywords()
def tune(
    f: Callable[..., Any],
    x: Any,
    init: Any,
    *args: Any,
    sigma: Any = None,
    noise: Gaussian | Poisson | None = None,
    bounds: tuple[Any, Any] | None = None,
    search: Search | None = None,
    weights: Any = None,
    operator: Any = None,
    projected: bool = False,
    method: Method | None = None,
    key: Any = None,
    has_aux: bool = False,
) -> Tuned:
    """Choose the parameters of `f(x, params, *args)` that minimise SURE. No clean data is needed.

    Args:
        init: The parameters to start from: a number, an array, or any pytree of them.
        bounds: A pair (low, high), each a number, None, or a pytree like `init`. A parameter with
            no bound keeps its sign if the shrinker breaks for the other, as it does for a negative
            threshold.
        search: Overrides the choice among `Scan()`, `Descent()` and `LinearSolve()`. With
            `Grid(values)`, only those candidates are tried.

    The other arguments are those of `sure`.

    >>> from jaxstein.shrinkers import soft_threshold
    >>> tuned = tune(soft_threshold, [0.5, -2, 3], 1.0, sigma=1)
    >>> round(float(tuned.params), 3), round(float(tuned.objective), 3)
    (0.5, 1.75)
    """
    x, parameters = as_arrays(x, "The data"), Parameters.of(init)
    if not (search is None or isinstance(search, Search)):
        raise TypeError(
            "search must be js.Scan(), js.Descent(), js.LinearSolve(), js.Grid(values) or None, "
            f"got {search!r:.80}."
        )
    box = Box(parameters.values, *parameters.bounds(bounds))
    if isinstance(search, Grid):
        box = _with_grid(box, parameters.candidates(search.values), bounds)
    request_for = partial(
        prepare_open,
        *(f, Layout.of(x), parameters, args, noise_model(sigma, noise)),
        weights=weights,
        operator=operator,
        projected=projected,
        method=method,
        key=key,
        has_aux=has_aux,
    )
    (formula, inputs), slots, signs = _over_signs(request_for, box)
    traits = Traits(formula, slots)
    search = _chosen(search, traits, slots.layout.size)
    procedure = Procedure(slots, None if isinstance(search, Grid) else search, signs)
    # The options that speed up long elementwise passes slow down a network's gradient.
    plain = isinstance(search, Descent) or under_trace((x, inputs, box))
    found = compiled(formula, procedure, jax.jit if plain else plainly_tuned_jit)(x, inputs, box)
    if is_concrete(found.objective) and not math.isfinite(found.objective):
        evaluate(formula, x, inputs)  # It raises, naming the cause.
        raise ValueError("SURE is not finite for any of the parameters that were tried.")
    return Tuned(
        parameters.replaced(found.values),
        *(found.estimate, found.objective, found.at_bound, found.converged, found.history),
        *(found.aux, found.blurred, (x, inputs, box, found.values)),
        *(formula, procedure, tuple(parameters.names)),
    )


def _with_grid(box: Box, grid: list[Any], bounds: Any) -> Box:
    """A grid's extremes are its bounds."""
    if bounds is not None:
        raise TypeError("A grid is its own bounds, so leave out `bounds`.")
    if (count := math.prod(map(len, grid))) > _MOST_CANDIDATES:
        raise ValueError(f"The grid has {count} combinations. Leave out `search` to have a scan.")
    return Box(box.start, [a.real.min(0) for a in grid], [a.real.max(0) for a in grid], grid)


def _over_signs(
    request_for: Callable[[Sequence[int]], tuple[Request, Slots]], box: Box
) -> tuple[Request, Slots, tuple[int, ...]]:
    """A formula for wherever the search may go, and the sign that each leaf must keep, or 0.

    A shrinker is vetted for jumps with its parameters of given signs, and may have one for others.
    """
    signs = [-1 if _holds(start, np.less) else 1 for start in box.start]
    request, slots = request_for(signs)
    traits, kept = Traits(request.formula, slots), [0] * len(signs)
    for index, (sign, start) in enumerate(zip(signs, box.start, strict=True)):
        limit = (box.low if sign > 0 else box.high)[index]
        if np.iscomplexobj(start) or request.formula.settings.flaw:
            continue
        if start.ndim:
            kept[index] = sign * traits.moves_kink(index)
        elif not _holds(limit, np.greater_equal if sign > 0 else np.less_equal):
            free = is_concrete(limit) and bool(np.isinf(limit))
            other = _unless_refused(request_for, [*signs[:index], -sign, *signs[index + 1 :]], free)
            breaks = other is None or bool(other.formula.settings.flaw)
            kept[index] = sign * (breaks and free)
            request = other if other and breaks and not free else request
    return request, slots, tuple(kept)


def _unless_refused(request_for: Any, signs: Sequence[int], avoidable: bool) -> Request | None:
    try:
        return request_for(signs)[0]
    except ValueError:  # The method that was asked for is wrong for these signs.
        if avoidable:
            return None
        raise


def _holds(value: Any, relation: Any) -> bool:
    """Whether a real value is known to stand in this relation to 0."""
    real = is_concrete(value) and not np.iscomplexobj(value)
    return real and bool(np.all(relation(jax.device_get(value), 0)))


def _chosen(search: Search | None, traits: Traits, count: int) -> Search:
    traits.require_used()
    if search is None:
        if traits.linear and count <= _MOST_SOLVED:
            return LinearSolve()
        scanned = count <= _FEW or (not traits.sloped and count <= _MOST_SCANNED)
        search = Scan() if scanned else Descent()
    if isinstance(search, LinearSolve) and not traits.linear:
        raise ValueError("js.LinearSolve() needs a shrinker that is linear in its parameters.")
    if isinstance(search, Descent):
        traits.require_slopes("Pass search=js.Scan(), or make the shrinker continuous.")
    return search
