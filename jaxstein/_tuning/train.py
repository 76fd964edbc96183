"""`train`: minibatch descent on SURE, stopped by SURE on examples that it never sees."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxstein._compile import under_trace
from jaxstein._divergence.methods import Hutchinson, Method, Structured, require_count
from jaxstein._keys import key_words
from jaxstein._keywords import checks_keywords
from jaxstein._progress import progress_bar
from jaxstein._sure.api import sure
from jaxstein._sure.evaluate import compiled, evaluate
from jaxstein._sure.noise import Gaussian, Poisson, noise_model
from jaxstein._tuning.examples import Examples
from jaxstein._tuning.objective import prepare_open
from jaxstein._tuning.parameters import Parameters
from jaxstein._tuning.results import Trained
from jaxstein._tuning.searches import require_optimizer
from jaxstein._tuning.stepping import Pace
from jaxstein._tuning.trainer import Judge, Start, Trainer
from jaxstein._tuning.traits import Traits

_JUDGE_PROBES = 8
_PATIENCE = 120  # Steps without progress before they are shortened.
_BATCH_COORDINATES = 2**15


@checks_keywords(sure)
def train(
    f: Callable[..., Any],
    examples: Any,
    init: Any,
    *args: Any,
    sigma: Any = None,
    noise: Gaussian | Poisson | None = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    steps: int = 20_000,
    progress: bool | None = None,
    method: Method | None = None,
    key: Any = 0,
    **options: Any,
) -> Trained:
    """Train the parameters of `f(x, params, *args)` on noisy examples alone.

    Up to a fifth of the examples are held out. Their SURE is unbiased, because no step depends on
    their noise. Steps shorten each time it stalls, and the parameters that did best on it are kept.

    Args:
        f: The estimator for one example, such as `lambda x, model: model(x)`.
        examples: An array or pytree whose first axis counts the examples, or a list or any other
            iterable of such batches, which may be endless.
        init: Any pytree of parameters, such as an Equinox or Flax model.
        sigma: The noise's standard deviation. Like `noise` and `args`, it describes one example.
        optimizer: An optax optimizer, which sees the tuned leaves as a list. The default is Adam
            with steps in proportion to the size of each leaf.
        batch_size: The examples in a step. The default is 32, or fewer if they are large.
        steps: The most steps to take.
        progress: Whether to show a progress bar. By default it is shown in a terminal or notebook.
        method: The default is the exact divergence if that is cheap, and else one fresh probe.
        options: `weights`, `operator`, `projected` and `has_aux`, as for `sure`.
    """
    if under_trace((init, args, sigma, noise)):
        raise TypeError("train runs a Python loop, so call it outside jit, vmap and grad.")
    require_optimizer(optimizer)
    require_count("steps", steps)
    if batch_size is not None:
        require_count("batch_size", batch_size)
    words = np.asarray(key_words(key))
    data, parameters = Examples(examples, np.random.default_rng(words)), Parameters.of(init)
    size = batch_size or int(np.clip(_BATCH_COORDINATES // max(1, data.layout.size), 1, 32))
    size = min(size, data.free.size)
    request_for = partial(
        prepare_open,
        *(f, data.layout, parameters, args, noise_model(sigma, noise)),
        [1] * len(parameters.tuned),
        key=words,
        repeated=True,
        **options,
    )
    (formula, inputs), slots = request_for(method=method)
    traits = Traits(formula, slots)
    traits.require_used()
    traits.require_slopes("Make the shrinker continuous, or use js.tune.")
    judging = formula
    if not method and formula.method(inputs) != Structured.name:
        formula, judging = (
            request_for(method=Hutchinson(n))[0].formula for n in (1, _JUDGE_PROBES)
        )

    trainer = Trainer(slots, optimizer, size)
    state = compiled(formula, Start(trainer))(parameters.values)
    advance = compiled(formula, trainer)
    judge = partial(compiled(judging, Judge(trainer)), jax.device_put(data.held_out))
    score, raw = map(float, judge(inputs, state.average))
    if not math.isfinite(score):
        for example in zip(*jax.tree.leaves(data.held_out), strict=True):
            x = data.layout.tree.unflatten(example)
            evaluate(formula, x, inputs)  # It raises, naming the cause.

    # A check comes before much can be memorised, and costs less than the steps before it.
    held = len(jax.tree.leaves(data.held_out)[0])
    interval = max(min(_PATIENCE // 3, 2 * data.free.size // size), 3 * held // size)
    patience = max(3, _PATIENCE // interval)
    best, pace, rows = (score, state.average), Pace(score), [(0, math.nan, score)]
    with progress_bar(progress, total=steps, desc="Training", unit="step") as bar:
        while (done := rows[-1][0]) < steps and not pace.settled:
            values, factor = [], float(pace.factor)
            for _ in range(min(interval, steps - done)):
                state, value = advance(state, data.batch(size), inputs, factor, raw)
                values.append(value)
            score = float(judge(inputs, state.average)[0])
            rows.append((done + len(values), float(np.mean(jax.device_get(values))), score))
            best = (score, state.average) if score < best[0] else best
            pace = pace.after(score, 1e-3 * max(min(abs(best[0]), raw), raw / 10), patience)
            bar.set_postfix_str(f"held-out SURE {best[0]:.5g}, raw data {raw:.5g}", refresh=False)
            bar.update(len(values))

    if not (useful := best[0] < raw):
        warnings.warn(
            f"Training found nothing better than the raw data: SURE {best[0]:.4g} on the held-out "
            f"examples, against {raw:.4g}. Try more examples, or a model of the form x + g(x).",
            stacklevel=3,
        )
    columns = map(np.array, zip(*rows, strict=True))
    history = dict(zip(("step", "training", "held_out"), columns, strict=True))
    return Trained(
        parameters.replaced(best[1]), best[0], raw, useful and bool(pace.settled), history
    )
