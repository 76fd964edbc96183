"""`js.risk` and `js.sure` on a GPU, against hand-written PyTorch, CuPy and JAX.

It needs those three installed and no network. Run it with XLA_PYTHON_CLIENT_PREALLOCATE=false, so
that JAX leaves memory for the others.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxstein as js
from benchmarks.gpu_peers import PEERS, rows_for
from benchmarks.simulation import SHRINKERS, ours
from benchmarks.timing import race, table
from tests import zoo

BATCHES = 100  # Of the peers' size, in one timed run.


def speeds():
    for name, f in SHRINKERS.items():
        for d in (10, 100, 100_000) if name == "positive_part" else (100,):
            theta = np.linspace(-1, 1, d)
            n = BATCHES * rows_for(theta)
            rivals = {"ours": partial(ours, f, theta, n, False)}
            rivals |= {peer: partial(make(name, theta), n) for peer, make in PEERS.items()}
            seconds = race(rivals, rounds=2, least=0)[0]
            yield name, d, *(seconds[who] / (n * d) * 1e12 for who in rivals)


def billion():
    for controls in False, True:
        run = partial(js.risk, zoo.positive_part, np.linspace(-1, 1, 100), sigma=1.0)
        seconds = race({0: partial(run, replications=1e9, controls=controls)}, rounds=1)[0][0]
        yield controls, seconds, f"{1e11 / seconds:.2g}"


def exact():
    x = jax.jit(lambda: 2 * jax.random.normal(jax.random.key(0), (10**9,)))()
    for name, f in SHRINKERS.items():
        rivals = {"sure": partial(js.sure, f, x, sigma=1.0), "read": partial(jax.jit(jnp.sum), x)}
        rivals["value"] = partial(jax.jit(lambda x, f=f: js.sure(f, x, sigma=1.0).value), x)
        seconds = race(rivals, rounds=3, least=0)[0]
        times = [seconds[who] * 1e3 for who in ("read", "sure", "value")]
        yield name, *times, times[1] / (2 * times[0])


def main():
    if jax.default_backend() != "gpu":
        return print("\nThere is no GPU to measure.")
    table("Simulation, ps per coordinate", ("shrinker", "d", "js.risk", *PEERS), speeds())
    table("10⁹ replications at d = 100", ("controls", "s", "coordinates a second"), billion())
    header = "shrinker", "one read", "js.sure", "its value alone, under jit", "js.sure / two reads"
    table("Exact SURE at d = 10⁹, ms", header, exact())
