"""The time to a given standard error: `tolerance=` against hand-written plain simulations.

A peer computes the loss alone, and is told exactly how many replications it needs.
"""

import itertools
from functools import partial

import numpy as np
from scipy.stats import gmean

import jaxstein as js
from benchmarks.simulation import SHRINKERS
from benchmarks.simulation_peers import PEERS
from benchmarks.timing import race, table

THETAS = {
    "zero": np.zeros,
    "sparse": lambda d: np.where(np.arange(d) % 10 == 0, 3.0, 0),
    "dense": lambda d: np.linspace(-2, 2, d),
}
# Each tolerance is what a plain simulation reaches with this many coordinates.
SHORT, LONG = 10**7, 2 * 10**8


def ours(f, theta, tolerance, keys):
    return js.risk(f, theta, sigma=1.0, tolerance=tolerance, key=next(keys)).value


def case(name, kind, d):
    f, theta = SHRINKERS[name], THETAS[kind](d)
    plain = js.risk(f, theta, sigma=1.0, replications=LONG // d)
    peers = {peer: make(name, theta, sure=False) for peer, make in PEERS.items()}
    trial = race({peer: partial(run, SHORT // d) for peer, run in peers.items()}, 3, least=0)[0]
    best = min(trial, key=trial.get)

    def seconds(coordinates):
        tolerance = plain.loss.stderr * (LONG / coordinates) ** 0.5
        run = partial(ours, f, theta, tolerance, itertools.count())
        return race({"peer": partial(peers[best], coordinates // d), "ours": run}, 3)[0].values()

    (peer, own), (short_peer, short_own) = seconds(LONG), seconds(SHORT)
    row = name, kind, d, plain.loss.stderr, best, peer * 1e3, own * 1e3
    return *row, peer / own, short_peer / short_own


def rows():
    ratios = []
    for setting in itertools.product(SHRINKERS, THETAS, (10, 1000)):
        row = case(*setting)
        ratios.append(row[-2:])
        yield row
    yield "geometric mean", *[""] * 6, *gmean(ratios)


def main():
    header = "shrinker", "θ", "d", "tolerance", "fastest peer", "peer, ms", "`js.risk`, ms", "ratio"
    table("Time to a standard error", (*header, "ratio, 20× shorter run"), rows())


if __name__ == "__main__":
    main()
