from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import jaxstein as js

X = np.array([1.0, 2, 2, 4])


def half(x):
    return x / 2


def with_real_nan(x):
    unused = jnp.where(x > 9, jnp.log(x - 9), 0)
    return unused + jnp.sqrt(x - 3)


@pytest.mark.parametrize(
    ("f", "x", "options", "message"),
    [
        (lambda x: x[:, None], X, {}, r"shape \(4, 1\) for data of shape \(4,\)"),
        (lambda x: (x, 1), X, {}, "has_aux=True"),
        (half, X, {"has_aux": True}, "pair"),
        (lambda x: x + 1j, X, {}, "complex values for real data"),
        (np.sort, X, {}, "NumPy"),
        (lambda x: x if x.sum() > 0 else -x, X, {}, "jnp.where"),
        (lambda x, t: x, X, {}, "missing 1 required positional argument: 't'"),
        (3, X, {}, "must be a function"),
        (half, X, {"sigma": 0}, "sigma must be positive"),
        (half, X, {"sigma": [1, -2, 1, 1]}, "sigma must be positive and finite, got -2"),
        (half, X, {"sigma": np.nan}, "sigma must be positive"),
        (half, X, {"sigma": None}, "Give either sigma="),
        (half, X, {"sigma": np.ones(3)}, r"sigma has shape \(3,\)"),
        (half, X, {"sigma": np.ones((4, 1))}, r"sigma has shape \(4, 1\)"),
        (half, X, {"sigma": {"a": 1}}, "sigma is nested as"),
        (half, [1, np.nan, 2], {}, r"must be finite, but has nan at \[1\]"),
        (jnp.tanh, np.inf, {}, "has inf"),
        (half, np.ma.masked_equal(X, 2), {}, "masked"),
        (half, [], {}, "empty"),
        (half, ["1", "2"], {}, "must hold numbers"),
        (half, X + 1e8, {}, "float32 cannot resolve.*jax_enable_x64"),
        (half, X * 1e-25, {"sigma": 1e-25}, "Change the units"),
        (half, X, {"weights": -X}, "weights must be finite and not negative"),
        (half, X, {"method": "jacfwd"}, r"js.Jacfwd\(\)"),
        (half, X, {"operator": np.ones((4, 3))}, r"operator has shape \(4, 3\)"),
        (half, X, {"projected": True}, "needs an operator"),
        (half, X / 3, {"sigma": None, "noise": js.Poisson()}, "must be counts"),
        (half, X, {"sigma": None, "noise": js.Gaussian(covariance=np.eye(3))}, "4 coordinates"),
        (lambda x, sigma=1: x, X, {"sigma": None, "noise": js.Gaussian(1, dof=3)}, "by name"),
        (js.shrinkers.james_stein, X[:2], {}, "at least 3 values"),
        (zoo.james_stein, np.zeros(4), {}, "not finite.*zoo.py"),
        (with_real_nan, X, {}, f"`sqrt` at .*py:{with_real_nan.__code__.co_firstlineno + 2}"),
        (jnp.sqrt, X - 1, {}, "derivative is not finite"),
    ],
)
def test_bad_input_names_its_cause(f, x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        js.sure(f, x, **{"sigma": 1} | options)


@pytest.mark.parametrize(
    "call", [js.divergence, js.sure, js.sure_each, js.sure_error, js.explain, js.tune, js.train]
)
def test_a_keyword_for_the_shrinker_gets_a_hint(call):
    with pytest.raises(TypeError, match=r"no option `t`.* position.*partial\(f, t=.*method"):
        call(zoo.soft, X, t=1.0)


def test_a_shrinker_that_cannot_be_traced_fails_alike_each_time():
    for _ in range(2):
        with pytest.raises(TypeError, match="NumPy"):
            js.divergence(np.sort, X)


@pytest.mark.parametrize("matrix", [[[1, 2], [0, 1]], [[1, 2], [2, 1]], [1, 2]])
def test_a_covariance_must_be_one(matrix):
    with pytest.raises(ValueError, match="covariance must be"):
        js.Gaussian(covariance=matrix)


@pytest.mark.parametrize(
    ("x", "sigma", "message"),
    [(X * np.nan, 1.0, "data is not finite"), (X, -1.0, "sigma"), (X + 1e8, 1.0, "float64")],
)
def test_under_jit_trouble_is_a_nan_with_a_reason(x, sigma, message):
    found = jax.jit(lambda x, sigma: js.sure(jnp.tanh, x, sigma=sigma))(x, sigma)
    assert np.isnan(found.value)
    assert message in repr(found)
    with pytest.raises(ValueError, match=message):
        float(found)


def test_float64_is_the_cure(float64):
    x = zoo.normals(50)
    shifted = js.sure(js.shrinkers.grand_mean, x + 1e8, sigma=1)
    assert float(shifted) == pytest.approx(float(js.sure(js.shrinkers.grand_mean, x, sigma=1)))


def test_a_bad_row_of_a_stack_is_named():
    with pytest.raises(ValueError, match=r"In data set 2: .* nan at \[1\]"):
        js.sure_each(half, [[1, 2], [3, 4], [5, np.nan]], sigma=1)


def test_a_list_of_dicts_is_a_stack_unless_they_differ():
    sets = [{"a": X, "b": [1, 2]}, {"a": 2 * X, "b": [3, 4]}]
    each = partial(js.sure_each, partial(jax.tree.map, jnp.zeros_like), sigma=1)

    assert each(sets).value.tolist() == [30 - 6, 125 - 6]
    for odd in {"a": X}, {"a": X[:3], "b": [1, 2]}, X:
        with pytest.raises(ValueError, match="one shape and nesting"):
            each([*sets, odd])
