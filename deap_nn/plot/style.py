"""The colors, axes and label formatting that all plots have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba_array
from matplotlib.ticker import MaxNLocator

# The Okabe-Ito palette, which color-blind readers can distinguish.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
BLUE, RED = COLORS[:2]
GREY, DARK_GREY, LIGHT_BLUE = "#A6A6A6", "#333333", "#DCECF7"
# There is one marker fewer than COLORS, so the first 56 (color, marker) pairs are distinct.
MARKERS = "o^sDvPX"

_MAX_LABEL_LENGTH = 24


def prepare_axes(ax: Axes | None, size: tuple[float, float] = (5.0, 3.5)) -> Axes:
    """Return `ax`, or the axes of a new figure of `size` inches."""
    if ax is None:
        # Importing pyplot selects a backend, which must not happen to a caller who passes `ax`.
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=size, layout="constrained").subplots()
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be None or one matplotlib Axes; got {type(ax).__name__}.")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def make_class_colors(count: int) -> np.ndarray:
    """Return up to 32 RGBA rows: COLORS, followed by its darker, lighter and greyer shades."""
    palette = to_rgba_array(COLORS)
    shades = [(palette + to_rgba_array(grey)) / 2 for grey in ("0.2", "1.0", "0.6")]
    return np.vstack([palette, *shades])[:count]


def format_label(text: Any) -> str:
    """Return user-supplied `text` as one short, printable line that mathtext does not parse."""
    line = " ".join("".join(char if char.isprintable() else " " for char in str(text)).split())
    if len(line) > _MAX_LABEL_LENGTH:
        # The suffix is retained because it distinguishes the categories of one column.
        line = line[: _MAX_LABEL_LENGTH - 9] + "…" + line[-8:]
    return line.replace("$", r"\$")


def add_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    options.setdefault("frameon", False)
    ax.legend(handles, labels, fontsize="small", **options)


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
