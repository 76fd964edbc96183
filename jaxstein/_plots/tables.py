"""A table's units before and after shrinking, and whether a normal prior suits them."""

from statistics import NormalDist
from typing import Any

import numpy as np

from jaxstein._plots.axes import panels

_MOST_INTERVALS = 300
_MOST_VECTORS = 5000  # Beyond this many points, a PDF or SVG holds them as an image.


def draw_shrinkage(*columns: np.ndarray, residuals: np.ndarray, ax: Any) -> Any:
    """`columns` are the raw values, the estimates and their bounds."""
    left, right = axes = panels(ax, 2)
    raw, estimate, lower, upper = np.array(columns)[:, ~np.isnan(columns[0] + columns[1])]
    dots = {"markersize": 3, "rasterized": raw.size > _MOST_VECTORS}
    if raw.size <= _MOST_INTERVALS:
        left.vlines(raw, lower, upper, color="C0", alpha=0.25, label="interval")
    left.plot(raw, estimate, "o", label="estimate", **dots)
    ends = np.sort(raw)[[0, -1]] if raw.size else raw
    left.plot(ends, ends, ":", color="grey", label="not shrunk")
    left.set(xlabel="raw", ylabel="shrunk", title="Raw against shrunk")
    left.legend(frameon=False)

    shares = (np.arange(residuals.size) + 0.5) / max(residuals.size, 1)
    normal = [NormalDist().inv_cdf(share) for share in shares.tolist()]
    right.plot(normal, np.sort(residuals), "o", **dots)
    right.axline((0, 0), slope=1, linestyle=":", color="grey")
    right.set(
        xlabel="normal quantile", ylabel="standardised residual", title="Is the prior normal?"
    )
    return axes
