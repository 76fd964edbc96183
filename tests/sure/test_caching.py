"""A call compiles once, and never answers for a function that has since changed."""

import functools
import gc
import math
import subprocess
import sys
import types
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstein as js
from jaxstein._tracing import shrinker
from jaxstein._tracing.cache import Cache

X = jnp.array([1.0, 2, 2, 4])
FACTOR = 0.5


@pytest.fixture
def compilations():
    events = []

    def record(name, seconds, **_):
        events.extend([name] * ("backend_compile" in name))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


def test_new_values_neither_trace_nor_compile(compilations):
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def f(x, t, sigma):
        return jnp.sign(x) * jnp.maximum(jnp.abs(x) - t * sigma, 0)

    js.sure(f, X, 0.3, sigma=1)
    assert compilations
    compilations.clear()
    found = js.sure(f, np.float32([1, 2, 3, 500]), 3.0, sigma=20.0)
    assert float(found) == 14 + 3600 + 400 * (2 - 4)
    assert not compilations


def test_fresh_lambdas_and_partials_share_a_program(compilations):
    def run(k):
        scale = np.full(4, k, np.float32)
        assert float(js.divergence(lambda x: scale * x, X)) == 4 * k
        assert js.divergence(functools.partial(js.shrinkers.linear, zeta=k), X).value == 4 - 4 * k

    run(1.0)
    compilations.clear()
    run(2.0)
    assert not compilations


def test_fresh_lambdas_do_not_pile_up_their_large_arrays(monkeypatch):
    monkeypatch.setattr(shrinker, "_TRACES", Cache(8))

    def run(k):
        table = jax.device_put(np.full(2**20, k, np.float32))
        assert float(js.divergence(lambda x: table[0] * x, X)) == 4 * k
        return weakref.ref(table)

    tables = [run(k) for k in range(6)]
    gc.collect()
    assert [table() is not None for table in tables] == [False] * 4 + [True] * 2


def test_a_changed_global_is_seen(monkeypatch):
    def inner(x):
        return FACTOR * x

    def f(x):
        return inner(x)

    assert js.divergence(f, X).value == 2
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    assert js.divergence(f, X).value == 8


class Scaler:
    def __init__(self):
        self.factor = 1.0

    def __call__(self, x):
        return self.factor * x


class Slotted:
    __slots__ = ("factor",)


@pytest.mark.parametrize("holder", [Scaler(), Slotted(), types.SimpleNamespace()])
def test_a_changed_attribute_is_seen(holder):
    f = holder if callable(holder) else lambda x: holder.factor * x
    for holder.factor in (1.0, 3.0):
        assert js.divergence(f, X).value == 4 * holder.factor


def test_an_array_changed_in_place_is_seen():
    kernel = np.zeros(256)

    def f(x):
        return jnp.fft.ifft(jnp.fft.fft(x) * jnp.fft.fft(kernel)).real

    for kernel[0] in (1.0, 3.0):
        assert float(js.divergence(f, np.ones(256))) == pytest.approx(256 * kernel[0])


def test_arguments_may_be_read_in_python():
    def f(x, times, t, mode, mask):
        for _ in range(times):
            x = x * math.sqrt(t) if mode == "scale" and t > 0 else x
        return x.at[mask].set(0)

    for t in (4.0, 9.0):
        assert float(js.divergence(f, X, 2, t, "scale", np.arange(4) < 1)) == pytest.approx(3 * t)


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    code = """import sys, jax
before = dict(jax.config.values)
import jaxstein
assert before.items() <= jax.config.values.items()
assert not {"matplotlib", "optax", "pandas", "scipy.stats", "tqdm"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("noise", [js.Gaussian(1), js.Gaussian(covariance=np.eye(4))])
def test_arrays_inside_a_custom_rule_are_not_kept(noise):
    def check(k):
        scale = np.full(4, k)
        inner = jax.jit(lambda x: scale * x)
        ruled = jax.custom_jvp(lambda x: inner(x))
        ruled.defjvps(lambda change, *_: inner(change))
        for f in js.custom_divergence(inner, lambda x: jnp.sum(scale)), ruled:
            assert float(js.sure(f, X, noise=noise)) == 25 * (k - 1) ** 2 + 8 * k - 4

    check(1.0)
    check(3.0)


def test_a_changed_module_of_settings_is_seen():
    settings = types.ModuleType("settings")
    for settings.factor in (1.0, 3.0):
        assert float(js.divergence(lambda x, s: s.factor * x, X, settings)) == 4 * settings.factor
