import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from jaxstein._simulation.engine.simulate import simulate

CONTROLS = ((1, -1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1))


@dataclasses.dataclass(frozen=True)
class Risk:
    shrinker: Callable

    def __call__(self, theta, z, key):
        x = theta + z
        estimate, divergence = self.shrinker(x), jnp.trace(jax.jacfwd(self.shrinker)(x))
        sure = jnp.sum((estimate - x) ** 2) + 2 * divergence - x.size
        return jnp.sum((estimate - theta) ** 2), sure, jnp.sum(z**2) - z.size, theta @ z


def james_stein(x):
    return x * (1 - (x.size - 2) / jnp.sum(x**2))


def positive_part(x):
    return x * jnp.maximum(1 - (x.size - 2) / jnp.sum(x**2), 0)


def soft(x):
    return x - jnp.clip(x, -1, 1)


def half(x):
    return x / 2


def pole(x):
    return x - x / jnp.sum(x**2)


def soft_risk(theta):
    def loss(x):
        return (x - np.clip(x, -1, 1) - theta) ** 2 * stats.norm.pdf(x - theta)

    return integrate.quad(loss, theta - 12, theta + 12, points=[-1, 1])[0]


def risk(shrinker, theta, key=0, controls=CONTROLS, **options):
    return simulate(
        Risk(shrinker),
        theta,
        size=theta.size,
        dtype="float32",
        key=key,
        controls=controls,
        **options,
    )


def many(shrinker, theta, runs, replications, controls=CONTROLS):
    found = [risk(shrinker, theta, key, controls, replications=replications) for key in range(runs)]
    return jax.tree.map(lambda *fields: np.array(fields), *found)


POSITIVE_PART_RISK = stats.chi2(10).expect(lambda s: (s - 8) ** 2 / s, lb=8)
LIGHT_TAILED = {
    "kink": (positive_part, np.zeros(10), POSITIVE_PART_RISK),
    "sparse": (soft, np.r_[3.0, 3, np.zeros(8)], 2 * soft_risk(3) + 8 * soft_risk(0)),
    "rare kink": (soft, np.full(1, 3.5), soft_risk(3.5)),
    "very rare kink": (soft, np.full(1, 5.0), soft_risk(5)),
    "collinear controls": (half, np.ones(10), 5),
    "constant control": (james_stein, np.zeros(10), 2),
}


@pytest.mark.parametrize("case", LIGHT_TAILED)
@pytest.mark.parametrize(("runs", "replications"), [(500, 200), (60, 100_000)])
def test_intervals_cover_and_light_tails_are_not_flagged(case, runs, replications):
    shrinker, theta, truth = LIGHT_TAILED[case]
    found = many(shrinker, theta, runs, replications)
    slack = 2 * (0.05 * 0.95 / runs) ** 0.5

    assert np.mean(abs(found.value - truth) < 1.96 * found.stderr) > 0.95 - slack
    assert np.mean(abs(found.means[:, 0] - truth) < 1.96 * found.stderrs[:, 0]) > 0.92 - slack
    assert np.all(found.stderr <= found.stderrs[:, 0])
    assert found.heavy_tailed.mean() < 0.05 + slack


def test_controls_cut_the_variance():
    found = risk(positive_part, np.zeros(10), replications=100_000)
    assert (found.stderrs[0] / found.stderr) ** 2 > 40


@pytest.mark.parametrize(("shrinker", "size"), [(pole, 2), (james_stein, 3)])
def test_infinite_variance_is_flagged(shrinker, size):
    assert many(shrinker, np.zeros(size), 20, 200_000, controls=()).heavy_tailed.mean() >= 0.9


def test_a_tolerance_does_not_chase_an_infinite_risk():
    found = risk(pole, np.zeros(2), controls=(), tolerance=1e-3)
    assert found.heavy_tailed
    assert found.replications < 10**8
