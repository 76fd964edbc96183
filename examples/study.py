"""A simulation study for a paper: a table, paired differences, and the README's figure."""

import numpy as np

import jaxstein as js

shrinkers = {
    "James–Stein": js.shrinkers.positive_part,
    "soft threshold": lambda x: js.shrinkers.soft_threshold(x, 1.2),
    "hard threshold": lambda x: js.shrinkers.hard_threshold(x, 2.5),
}


def sparse(strength):
    return strength * (np.arange(100) < 10)


study = js.compare(shrinkers, sparse, grid={"strength": np.arange(29) / 4}, sigma=1, tolerance=0.05)
print(study.to_frame().pivot(index="strength", columns="shrinker", values="risk").round(1))
print(study.difference("hard threshold", "soft threshold").round(2))

axes = study.plot()
axes.set(xlabel="size of the 10 nonzero means among 100, in σ", ylim=(0, None))
axes.figure.set_size_inches(6.4, 2.8)
axes.figure.savefig("risks.png", dpi=110)
