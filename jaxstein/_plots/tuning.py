"""SURE against a parameter, and against the steps of a search."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxstein._plots.axes import panels


def draw_profiles(
    labels: Sequence[str], lines: np.ndarray, values: np.ndarray, best: np.ndarray, ax: Any
) -> Any:
    """A panel for each parameter, with its chosen value marked."""
    axes = panels(ax, len(labels))
    for panel, label, line, curve, chosen in zip(axes, labels, lines, values, best, strict=True):
        panel.plot(line, np.where(np.isfinite(curve), curve, np.nan))
        panel.plot(chosen, curve[np.argmin(np.abs(line - chosen))], "o", label=f"{chosen:.4g}")
        panel.set(xlabel=label, ylabel="SURE")
        panel.legend(frameon=False)
    return axes if len(axes) > 1 else axes[0]


def draw_search(history: np.ndarray, ax: Any) -> Any:
    """A history ends in copies of its last value if the search stopped early."""
    (ax,) = panels(ax, 1)
    last = np.flatnonzero(np.diff(history)).max(initial=0) + 1
    ax.plot(history[: last + 1])
    ax.set(xlabel="step", ylabel="SURE")
    return ax


def draw_training(history: Mapping[str, np.ndarray], raw: float, ax: Any) -> Any:
    (ax,) = panels(ax, 1)
    steps, held_out = history["step"], history["held_out"]
    ax.plot(steps, history["training"], label="training")
    ax.plot(steps, held_out, label="held out")
    ax.axhline(raw, color="grey", linestyle=":", label="raw data")
    best = np.nanargmin(held_out)
    ax.plot(steps[best], held_out[best], "ko", label="kept")
    # The first steps can be far worse than anything of interest.
    ax.set(xlabel="step", ylabel="mean SURE of an example")
    ax.set_ylim(max(ax.get_ylim()[0], -raw / 4), 1.5 * max(raw, held_out[best]))
    ax.legend(frameon=False)
    return ax
