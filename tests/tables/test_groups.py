"""`shrink_groups`, against pandas and dense least squares."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import jaxstein as js

RNG = np.random.default_rng(0)
UNIT = np.repeat(np.arange(12), [1, 2, 3, 5, 8, 13] * 2)
ROWS = pd.DataFrame(
    {
        "unit": UNIT,
        "severity": UNIT / 4 + RNG.normal(size=64),
        "ward": RNG.choice(list("abc"), 64),
        "region": UNIT % 2,
        "w": RNG.uniform(1, 9, 64),
    }
)
ROWS["y"] = 2 * RNG.normal(size=12)[UNIT] + ROWS.severity + RNG.normal(size=64)


def shrink(table=ROWS, **options):
    return js.shrink_groups(table, **{"group": "unit", "value": "y"} | options)


def test_it_is_the_variance_of_the_mean_that_enters():
    y = np.add.outer([2, 4, 6, 8, 10], 12**0.5 * np.array([-1, -1, 1, 1]))
    long = {"unit": np.repeat(list("abcde"), 4), "y": y.ravel()}
    wide = pd.DataFrame(y, pd.Index(list("abcde"), name="unit"))
    for found in (
        shrink(long),
        shrink(long, within_variance=16),
        shrink(wide, value=None, wide=True),
    ):
        assert found.estimate[list("abcde")].tolist() == pytest.approx([2.8, 4.4, 6, 7.6, 9.2])
        assert found.within_variance == pytest.approx(16) and "16" in found.summary()


def test_a_unit_seen_once_gets_the_pooled_variance_and_the_smallest_weight():
    found = shrink({"unit": list("aabbccdde"), "y": [1, 3, 4, 6, 3, 5, 5, 7, 20]})
    assert found.stderr.tolist() == pytest.approx([1, 1, 1, 1, 2**0.5])
    assert found.weight.idxmin() == "e"


def test_weights_and_adjustment_are_least_squares_with_an_effect_for_each_unit():
    mix = np.column_stack([ROWS.severity, ROWS.ward == "b", ROWS.ward == "c"])
    mix = mix - np.average(mix, 0, ROWS.w)
    root = np.sqrt(ROWS.w.to_numpy())
    design = np.column_stack([np.eye(12)[UNIT], mix]) * root[:, None]
    solution, squares = np.linalg.lstsq(design, ROWS.y * root)[:2]
    variance = squares[0] / (64 - 15)
    errors = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))

    found = shrink(weights="w", adjust=["severity", "ward"])
    assert [*found.raw, *found.adjustments] == pytest.approx(solution)
    assert list(found.adjustments.index) == ["severity", "ward=b", "ward=c"]
    assert [found.within_variance, *found.stderr] == pytest.approx([variance, *errors[:12]])
    assert "partly" not in found.summary()
    alone = shrink(ROWS.assign(ward=["z", *ROWS.ward[1:]]), adjust="ward")
    assert "partly adjusted: 0." in " ".join(alone.summary().split())


def test_adjusting_many_units_needs_no_matrix_of_indicators():
    unit = np.arange(60_000) // 3
    rows = {"unit": unit, "y": RNG.normal(size=60_000), "ward": RNG.choice(list("abcd"), 60_000)}
    tracemalloc.start()
    assert shrink(rows, adjust="ward").adjustments.abs().max() < 4 * (3 / 15_000) ** 0.5
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8


def test_covariates_are_those_of_the_unit():
    found = shrink(covariates="region", categorical="region")
    expected = js.shrink(found.raw, found.stderr, covariates=np.arange(12) % 2)
    assert found.estimate.to_numpy() == pytest.approx(expected.estimate.to_numpy())
    assert list(found.coefficients.index) == ["intercept", "region=1"]


def test_own_variances_follow_the_units_only_as_far_as_they_truly_differ():
    unit, sd = np.arange(5000) // 10, np.exp(RNG.normal(size=500) / 2)
    noise = RNG.normal(size=5000)
    found = shrink({"unit": unit, "y": noise * sd[unit]}, within_variance="own")
    assert np.corrcoef(found.stderr, sd)[0, 1] > 0.85
    found = shrink({"unit": unit, "y": noise}, within_variance="own")
    assert np.ptp(found.stderr) < 0.25 * np.ptp(noise.reshape(500, 10).std(1)) / 10**0.5


def test_rows_that_cannot_be_used_are_reported_and_their_units_stay():
    more = {"unit": [np.nan, 3, 20, 21], "y": [1, np.nan, np.nan, 5], "w": [1, 1, 1, 0]}
    found = shrink(pd.concat([ROWS, pd.DataFrame(more)], ignore_index=True), weights="w")
    usual, summary = shrink(weights="w"), " ".join(found.summary().split())
    assert found.estimate.iloc[:12].to_numpy() == pytest.approx(usual.estimate.to_numpy())
    assert np.isnan(found.estimate[20]) and found.estimate[21] == pytest.approx(usual.target[0])
    for reason in ("no label, in row 64", "no value, in rows 65, 66", "or trials, in row 67"):
        assert reason in summary


def test_several_columns_may_name_a_unit():
    found = shrink(ROWS.assign(third=UNIT // 2)[::-1], group=["third", "region"])
    assert found.estimate[5, 1] == found.estimate.iloc[0] == pytest.approx(shrink().estimate[11])


def test_rows_with_standard_errors_are_never_merged():
    found = shrink({"unit": list("abcda"), "y": [2, 4, 6, 8, 10]}, stderr=2)
    assert found.estimate["a"].tolist() == pytest.approx([2.8, 9.2]) and "repeat" in found.summary()


def test_rates_come_back_as_rates_whether_counted_or_listed():
    deaths = np.array([0, 9, 3, 12, 30, 0])
    counts = {"unit": range(6), "deaths": deaths, "cases": [30] * 5 + [0]}
    found = shrink(counts, value=None, successes="deaths", trials="cases", scale="arcsine")
    angles = np.arcsin(np.sqrt((deaths[:5] + 0.25) / 30.5))
    expected = np.sin(js.shrink(angles, 0.5 / 30**0.5).estimate) ** 2
    assert found.estimate.tolist() == pytest.approx([*expected, np.sin(angles.mean()) ** 2])
    assert found.lower.min() == 0 and found.upper.max() == 1 and found.raw[0] == 0
    listed = {"unit": np.arange(150) // 30, "died": (np.arange(30) < deaths[:5, None]).ravel()}
    found = shrink(listed, value=None, successes="died", scale="arcsine")
    assert found.estimate.to_numpy() == pytest.approx(expected)


def test_rates_that_span_powers_of_ten_still_gain():
    rng = np.random.default_rng(0)
    truth = 10 ** rng.uniform(-4, -0.5, 20_000)
    deaths = rng.binomial(100, truth)
    found = js.shrink_groups({"deaths": deaths}, successes="deaths", trials=100)
    gains = (found.raw - truth) ** 2 - (found.estimate - truth) ** 2
    assert gains.mean() > 3 * gains.sem()
    alike = js.shrink_groups({"hits": rng.binomial(100, 0.2, 20)}, successes="hits", trials=100)
    assert "on the arcsine scale" in " ".join(alike.summary().split())


@pytest.mark.parametrize("scale", [1e180, 1e-180])
def test_rows_whose_squares_are_out_of_range_are_refused(scale):
    with pytest.raises(ValueError, match="out of range"):
        shrink(ROWS.assign(y=ROWS.y * scale))


def test_rare_events_are_not_inflated():
    deaths = np.random.default_rng(0).binomial(40, 0.004, 500)
    found = js.shrink_groups({"deaths": deaths}, successes="deaths", trials=40)
    assert found.estimate.mean() == pytest.approx(deaths.mean() / 40)
    none = js.shrink_groups({"deaths": [0] * 5}, successes="deaths", trials=40)
    assert not none.estimate.any() and none.upper.between(3 / 200, 3 / 40).all()


def test_rates_can_be_adjusted():
    rows = ROWS.assign(died=ROWS.y > 1)
    found = shrink(rows, value=None, successes="died", adjust="severity")
    expected = shrink(rows, value="died", adjust="severity").estimate.clip(0, 1)
    assert found.estimate.to_numpy() == pytest.approx(expected.to_numpy())


def test_the_truth_scores_both():
    found = shrink({"unit": range(5), "y": [2, 4, 6, 8, 10], "t": [6] * 5}, stderr=2, truth="t")
    assert "40 raw and 25.6 shrunk" in found.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": "score"}, "no column 'score'. The columns are 'unit', 'severity'"),
        ({"adjust": "y"}, "'y' is observed"),
        ({"value": "ward"}, "In row 0 of 'ward', '.' is not a number"),
        ({"covariates": "severity"}, "varies within the unit 1.*`adjust`"),
        ({"adjust": "region"}, "never varies.*`covariates`"),
        ({"categorical": "region"}, "but not `adjust`"),
        ({"weights": "y"}, "is negative"),
        ({"group": None}, "second row"),
        ({"stderr": "w", "weights": "w"}, "together"),
        ({"value": None}, "one `value`"),
        ({"within_variance": -1}, "positive number"),
        ({"value": None, "successes": "w", "trials": "region"}, "more than the trials"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        shrink(**options)
