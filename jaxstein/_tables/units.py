"""What every kind of table is reduced to before it is shrunk."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

_LISTED = 5


@dataclasses.dataclass
class Units:
    """An entry for each unit.

    Attributes:
        labels: A pandas index, or None if the data came as plain arrays.
        raw: Each unit's own average, on the scale of the results.
        values: The same on the scale on which it is shrunk, to which `stderr` refers.
        scale: For rates, "arcsine" or "linear".
        dof: The degrees of freedom of `stderr`.
        columns: More to show beside each unit, such as its number of rows.
        notes: What the summary should say about how these were made.
    """

    labels: Any
    raw: np.ndarray
    values: np.ndarray
    stderr: np.ndarray
    scale: str | None = None
    dof: Any = np.inf
    within_variance: float | None = None
    adjustments: Any = None
    covariates: Any = None
    truth: np.ndarray | None = None
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def reported(self, values: np.ndarray) -> np.ndarray:
        """From the scale of `values` to that of `raw`."""
        if self.scale == "arcsine":
            return np.sin(values.clip(0, np.pi / 2)) ** 2
        return values.clip(0, 1) if self.scale else values

    def named(self, which: np.ndarray) -> str:
        return listed(np.flatnonzero(which) if self.labels is None else self.labels[which])


def listed(items: Sequence[Any] | np.ndarray, most: int = _LISTED) -> str:
    """The first few, and the number of the rest."""
    names = (" ".join(map(str, a)) if isinstance(a, tuple) else str(a) for a in items[:most])
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(names) + rest


def in_rows(numbers: Any) -> str:
    return f"in row{'s' * (len(numbers) > 1)} {listed(numbers)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (int(count) != 1)}"
