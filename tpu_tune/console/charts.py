"""Charts as `<img>` tags that hold their own picture. No text from a user is drawn into one."""

import base64
import html
import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
"""The palette of Okabe and Ito, which colour-blind readers can tell apart, with grey for its yellow."""

_MOST_POINTS = 500
_MOST_LABELS = 10


class Curve(NamedTuple):
    steps: Sequence[float]
    values: Sequence[float]
    color: str = COLORS[0]
    dotted: bool = False


def lines(title: str, curves: Sequence[Curve], from_zero: bool = False) -> str:
    """A line chart over the steps."""
    axes = _axes(title, (5, 2.8))
    for curve in curves:
        steps, values = _downsampled(curve.steps), _downsampled(curve.values)
        style = "o:" if curve.dotted or len(steps) == 1 else "-"
        axes.plot(steps, values, style, color=curve.color, linewidth=1.3, markersize=4)
    if from_zero:
        highest = max(max(curve.values) for curve in curves)
        axes.set_ylim(0, 1.1 * highest if highest else 1)
    axes.set_xlabel("Step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return _image(axes, title)


def heat_map(title: str, load: np.ndarray, layers: Sequence[int]) -> str:
    """`load` is (layers, experts), and `layers` has their numbers. Each is shown against its own mean."""
    axes = _axes(title, (7, min(6, 1.8 + 0.12 * len(load))))
    relative = load / np.maximum(load.mean(axis=1, keepdims=True), 1e-9)
    cells = axes.imshow(relative, aspect="auto", cmap="viridis", vmin=0, interpolation="none")
    axes.figure.colorbar(cells, label="Times the mean load")
    axes.set(xlabel="Expert", ylabel="Layer")
    rows = range(0, len(layers), math.ceil(len(layers) / _MOST_LABELS))
    axes.set_yticks(rows, [str(layers[row]) for row in rows])
    return _image(axes, title)


def _downsampled(values: Sequence[float]) -> np.ndarray:
    """The means of consecutive groups of `values`, at most `_MOST_POINTS` of them."""
    group_size = max(1, math.ceil(len(values) / _MOST_POINTS))
    starts = np.arange(0, len(values), group_size)
    counts = np.diff([*starts, len(values)])
    return np.add.reduceat(np.asarray(values, float), starts) / counts


def _axes(title: str, inches: tuple[float, float]) -> Axes:
    axes = Figure(inches, layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize=11)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return axes


def _image(axes: Axes, title: str) -> str:
    picture, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(picture, format="svg", metadata={"Date": None})
    content = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{html.escape(title)}" src="data:image/svg+xml;base64,{content}">'
