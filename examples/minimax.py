"""Design a minimax rule by gradient descent on its exact risk.

One observation x ~ N(θ, 1) has |θ| ≤ 2. The rule is an odd function through a few knots. Descent in
the knots' heights lowers its worst risk over a grid of θ.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxstein as js

BOUND, STEPS = 2.0, 300
KNOTS = np.linspace(0, 4.5, 7)


def rule(x, heights):
    return jnp.sign(x) * jnp.interp(jnp.abs(x), KNOTS, jnp.append(0, heights))


def risk(theta, heights):
    return js.exact_risk(rule, theta, heights, sigma=1).value


slopes = jax.jit(jax.vmap(jax.value_and_grad(risk, 1), (0, None)))
thetas = jnp.linspace(0, BOUND, 9)
optimizer = optax.adam(optax.cosine_decay_schedule(0.05, STEPS))


@jax.jit
def descend(heights, state, risks, gradients):
    """The gradient of a smooth maximum is that of the Bayes risk under the worst prior."""
    updates, state = optimizer.update(jax.nn.softmax(200 * risks) @ gradients, state)
    return heights + updates, state


heights = jnp.minimum(KNOTS[1:], BOUND)  # Maximum likelihood, nearly.
state, start = optimizer.init(heights), slopes(thetas, heights)[0].max()
for _ in range(STEPS):
    heights, state = descend(heights, state, *slopes(thetas, heights))

print("x         ", *(f"{x:5.2f}" for x in KNOTS[1:]))
print("estimate  ", *(f"{height:5.2f}" for height in heights))
print(f"worst risk {slopes(thetas, heights)[0].max():.3f}, from {start:.3f} at the start")
print(f"best linear rule {BOUND**2 / (1 + BOUND**2):.3f}")
