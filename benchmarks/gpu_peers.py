"""Hand-written GPU simulations with closed-form SURE, in float32, as rivals for `js.risk`.

`PEERS[name](shrinker, theta)` returns `run(replications) -> (mean loss, mean SURE)`, as in
`simulation_peers`. Totals stay on the card until the end, and batches are large enough to fill it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

BATCH_VALUES = 2**26


def james_stein(xp, x, theta, *, free):
    d = x.shape[1]
    constant = d - 2.0 - free
    if free:
        centre = x.mean(axis=1, keepdims=True)
        x, theta = x - centre, theta - centre
    spread = (x * x).sum(axis=1, keepdims=True)
    sure = xp.where(spread > constant, d - constant**2 / spread, spread - d + 2 * free)
    error = (1 - constant / spread).clip(0, None) * x - theta
    return (error * error).sum(axis=1).sum(), sure.sum()


def soft_threshold(xp, x, theta):
    clipped = x.clip(-1, 1)
    error = x - clipped - theta
    sure = clipped * clipped + 2 * (abs(x) > 1) - 1
    return (error * error).sum(axis=1).sum(), sure.sum(axis=1).sum()


FORMS = {
    "positive_part": functools.partial(james_stein, free=0),
    "soft_threshold": soft_threshold,
    "grand_mean": functools.partial(james_stein, free=1),
}


def rows_for(theta):
    return max(1, BATCH_VALUES // theta.size)


def in_batches(totals, rows):
    """Whole batches only, so `replications` should be a multiple of `rows`."""

    def run(replications):
        parts = [totals(index) for index in range(replications // rows)]
        return tuple(float(sum(column)) / replications for column in zip(*parts, strict=True))

    return run


def torch_peer(shrinker, theta, compiled=None):
    import torch

    rows, theta = rows_for(theta), torch.tensor(theta[None], dtype=torch.float32, device="cuda")
    noise = functools.partial(torch.randn, rows, theta.shape[1], device="cuda")
    score = lambda z: FORMS[shrinker](torch, theta + z, theta)
    torch.compiler.reset()
    if compiled == "all":
        fused = torch.compile(lambda: score(noise()), dynamic=False)
        return in_batches(lambda _: fused(), rows)
    fused = torch.compile(score, dynamic=False) if compiled else score
    return in_batches(lambda _: fused(noise()), rows)


def cupy_peer(shrinker, theta):
    import cupy

    rows, theta = rows_for(theta), cupy.asarray(theta[None], cupy.float32)
    generator = cupy.random.RandomState(0)  # cuRAND's host API, which is CuPy's fastest.
    noise = lambda: generator.standard_normal((rows, theta.size), dtype=cupy.float32)
    return in_batches(lambda _: FORMS[shrinker](cupy, theta + noise(), theta), rows)


def jax_peer(shrinker, theta, generator="threefry2x32"):
    rows, theta = rows_for(theta), jnp.asarray(theta[None], jnp.float32)

    @jax.jit
    def totals(theta, index):
        key = jax.random.fold_in(jax.random.key(0, impl=generator), index)
        x = theta + jax.random.normal(key, (rows, theta.size), np.float32)
        return FORMS[shrinker](jnp, x, theta)

    return in_batches(functools.partial(totals, theta), rows)


PEERS = {
    "PyTorch": torch_peer,
    "CuPy": cupy_peer,
    "JAX": jax_peer,
    "JAX, rbg": functools.partial(jax_peer, generator="rbg"),
    "torch.compile": functools.partial(torch_peer, compiled="all"),
    "cuRAND + torch.compile": functools.partial(torch_peer, compiled="arithmetic"),
}
