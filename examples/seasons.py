"""How often does shrinking beat raw averages? A million seasons of quarterbacks, then physicians.

The noise that counts is that of a unit's average: the spread of one game over √games.
"""

import jax
import numpy as np

import jaxstein as js

SEASONS = 1_000_000


def report(title, rules, truth, stderr):
    """Each season draws new true values, and an average for each unit."""
    rules = {"raw averages": lambda x: x} | rules
    study = js.compare(rules, truth, sigma=stderr, replications=SEASONS, sure=False)
    print(f"\n{title}: total squared error over {SEASONS:,} seasons")
    for name, risk, error in study.to_frame()[["shrinker", "risk", "stderr"]].to_numpy():
        line = f"  {name:36}{risk:9.1f} ± {error:.1f}"
        if name != "raw averages":
            line += f"   wins {study.difference(name, 'raw averages').wins.item():.1%} of them"
        print(line)


# 32 quarterbacks, whose true ratings differ by about 8, play 16 games that vary by about 25.
games, game_sd = 16, 25.0
report(
    "Quarterbacks",
    {
        "James-Stein": js.shrinkers.grand_mean,
        "with a game's variance, by mistake": lambda x: js.shrinkers.grand_mean(x, game_sd),
    },
    lambda key: 85 + 8 * jax.random.normal(key, (32,)),
    game_sd / np.sqrt(games),
)

# 20 physicians, whose true scores differ by about 4, see 2 to 200 patients who vary by about 15.
caseloads, patient_sd = np.geomspace(2, 200, 20).round().astype(int), 15.0
report(
    "Physicians",
    {"James-Stein, a weight for each": js.shrinkers.unequal_moments},
    lambda key: 70 + 4 * jax.random.normal(key, caseloads.shape),
    patient_sd / np.sqrt(caseloads),
)

# One such year as an analyst would have it, with a row for each patient.
rng = np.random.default_rng(0)
physician = np.repeat(np.arange(caseloads.size), caseloads)
truth = (70 + 4 * rng.normal(size=caseloads.size))[physician]
score = truth + patient_sd * rng.normal(size=truth.size)
year = {"physician": physician, "score": score, "truth": truth}
print(f"\n{js.shrink_groups(year, group='physician', value='score', truth='truth').summary()}")
