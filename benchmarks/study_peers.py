"""A hand-written study, as rivals for `js.compare`.

Four shrinkers are run at each row of `thetas`, all on one draw of the noise. `PEERS[name](thetas)`
returns `run(replications) -> (means, stderrs)`, each as [settings, 4 risks and 6 differences].
Neither peer finds SURE, counts wins or failures, or looks at the tails.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.simulation_peers import CORES, in_faster_precision, kernel, on_threads
from tests import zoo

SHRINKERS = {
    "positive part": zoo.positive_part,
    "grand mean": zoo.grand_mean,
    "soft": zoo.soft,
    "hard": zoo.hard,
}
PAIRS = tuple(itertools.combinations(range(len(SHRINKERS)), 2))


def summary(means, squares, replications):
    return means, np.sqrt((squares - means**2) / (replications - 1))


@kernel(inline="always")
def losses(theta, z, out):
    """All four in two passes."""
    real, d = theta.dtype.type, theta.size
    total = square = real(0)
    for i in range(d):
        x = theta[i] + z[i]
        total += x
        square += x * x
    mean = total / real(d)
    keep = max(real(1) - real(d - 2) / square, real(0))
    kept = max(real(1) - real(d - 3) / (square - total * mean), real(0))
    a = b = c = e = real(0)
    for i in range(d):
        x = theta[i] + z[i]
        a += (keep * x - theta[i]) ** 2
        b += (mean + kept * (x - mean) - theta[i]) ** 2
        c += (z[i] - min(max(x, real(-1)), real(1))) ** 2
        e += (z[i] if abs(x) > real(1.5) else theta[i]) ** 2
    out[0], out[1], out[2], out[3] = a, b, c, e


@functools.cache
def numba_totals(real):
    @kernel
    def totals(thetas, generator, replications):
        z, scores = np.empty(thetas.shape[1], real), np.empty(10)
        sums = np.zeros((2, len(thetas), scores.size))
        for _ in range(replications):
            for i in range(z.size):
                z[i] = generator.standard_normal(dtype=real)
            for s in range(len(thetas)):
                losses(thetas[s], z, scores)
                for p, (a, b) in enumerate(PAIRS):
                    scores[4 + p] = scores[a] - scores[b]
                for c in range(10):
                    sums[0, s, c] += scores[c]
                    sums[1, s, c] += scores[c] ** 2
        return sums

    return totals


def numba_peer(_, thetas, *unused):
    run = on_threads(functools.partial(numba_totals(thetas.dtype.type), thetas), CORES)
    return lambda replications: summary(*run(replications), replications)


def jax_peer(thetas):
    thetas = jnp.asarray(thetas, jnp.float32)
    rows = max(1, 2**19 // thetas.size)

    def scores(theta, z):
        each = [jnp.sum((f(theta + z) - theta) ** 2) for f in SHRINKERS.values()]
        return jnp.stack(each + [each[a] - each[b] for a, b in PAIRS])

    @jax.jit
    def totals(thetas, start, stop):
        z = jax.random.normal(jax.random.fold_in(jax.random.key(0), start), (rows, thetas.shape[1]))
        found = jax.vmap(jax.vmap(scores, (0, None)), (None, 0))(thetas, z)
        found *= (start + jnp.arange(rows) < stop)[:, None, None]
        return jnp.stack([found.sum(0), jnp.sum(found**2, 0)])

    def run(replications):
        chunks = [totals(thetas, start, replications) for start in range(0, replications, rows)]
        sums = np.sum(jax.device_get(chunks), axis=0, dtype=np.float64)
        return summary(*sums / replications, replications)

    return run


PEERS = {"numba": functools.partial(in_faster_precision(numba_peer), None), "jit + vmap": jax_peer}
