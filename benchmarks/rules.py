"""Shrinkers `f(x, t)` as a user would first type them. None is in the tests or the catalogue."""

import jax
import jax.numpy as jnp
from jax import lax


def logistic_gate(x, t):
    return x * jax.nn.sigmoid(2 * (x**2 - t**2))


def elastic_net(x, t):
    return (x - jnp.clip(x, -t, t)) / (1 + t / 4)


def minimax_concave(x, t):
    ramp = 1.5 * jnp.sign(x) * jax.nn.relu(jnp.abs(x) - t)
    return jnp.where(jnp.abs(x) < 3 * t, ramp, x)


def keep_or_halve(x, t):
    """It jumps."""
    return jnp.where(x**2 > t**2, x, x / 2)


def limited_translation(x, t):
    pull = (x.size - 3) / (x.size * jnp.var(x)) * (x - x.mean())
    return x - jnp.clip(pull, -t, t)


def group_lasso(x, t):
    groups = x.reshape(-1, 5)
    lengths = jnp.sqrt(jnp.sum(groups**2, axis=1, keepdims=True))
    return jnp.where(lengths > t, groups - t * groups / lengths, 0).ravel()


def neighbourhood(x, t):
    energy = jnp.convolve(x**2, jnp.ones(3), "same")
    return x * jnp.maximum(1 - t**2 / energy, 0)


def towards_a_line(x, t):
    time = jnp.linspace(-1, 1, x.size)
    line = x.mean() + time * (time @ x) / (time @ time)
    return line + (x - line) / (1 + t**2)


def winsorised(x, t):
    low, high = jnp.percentile(x, jnp.array([10, 90]))
    return (x + t**2 * jnp.clip(x, low, high)) / (1 + t**2)


def huber_centre(x, t):
    def reweigh(_, centre):
        weights = 1 / jnp.maximum(jnp.abs(x - centre), 1)
        return jnp.sum(weights * x) / jnp.sum(weights)

    centre = lax.fori_loop(0, 10, reweigh, x.mean())
    return centre + (x - centre) / (1 + t**2)


def sparse_share(x, t):
    """The share of means that are not 0 is fitted by EM, to a tolerance."""

    def chance(share):
        return jax.nn.sigmoid(jnp.log(share / (1 - share) / 2) + 3 * x**2 / 8)

    def step(state):
        return (1 + jnp.sum(chance(state[0]))) / (2 + x.size), state[0]

    share, _ = lax.while_loop(lambda s: jnp.abs(s[0] - s[1]) > 1e-4, step, (0.5, 0.0))
    return chance(share) * x / (1 + t**2 / 3)


def diffusion(x, t):
    def step(y, _):
        flow = jnp.tanh(jnp.diff(y) / t) * t / 4
        return y + jnp.diff(flow, prepend=0, append=0), None

    return lax.scan(step, x, length=3)[0]


COORDINATEWISE = logistic_gate, elastic_net, minimax_concave, keep_or_halve
RULES = (
    *COORDINATEWISE,
    *(limited_translation, group_lasso, neighbourhood, towards_a_line),
    *(winsorised, huber_centre, sparse_share, diffusion),
)
