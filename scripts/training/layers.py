"""Each layer's gradient norm and update ratio, and their picture."""

import math
import sys
from collections import defaultdict
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure

Layers = dict[str, tuple[float, float]]
"""The gradient norm and the update ratio of each layer, in the model's order."""

_TITLES = ("gradient norm", "update ratio")
_MOST_NAMES = 60


def by_layer(metrics: dict[str, float]) -> Layers:
    """A layer's weight and bias count as one vector."""
    parameters = defaultdict(list)
    for key, gradient in metrics.items():
        figure, _, name = key.partition("/")
        if figure == "grad_norm" and name:
            weight, ratio = metrics[f"weight_norm/{name}"], metrics[f"update_ratio/{name}"]
            layer = name.removeprefix("module.").rsplit(".", 1)[0]  # The prefix is DDP's.
            parameters[sys.intern(layer)].append((gradient, weight, ratio * weight))
    layers = {}
    for layer, rows in parameters.items():
        gradient, weight, change = (math.hypot(*column) for column in zip(*rows, strict=True))
        layers[layer] = gradient, change / weight if weight else 0.0
    return layers


def plot_layers(watched: dict[int, Layers]) -> Any:
    """Two heat maps, with a row for each layer and a column for each watched update."""
    names = list(dict.fromkeys(name for layers in sorted(watched.values(), key=len, reverse=True) for name in layers))
    table = np.array([[layers.get(name, (0, 0)) for layers in watched.values()] for name in names], dtype=float)
    updates = list(watched)
    columns, rows = [*updates, updates[-1] + max(np.diff(updates), default=1)], np.arange(len(names) + 1) - 0.5
    figure = Figure(figsize=(11, 2 + 0.15 * min(len(names), _MOST_NAMES)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title, values in zip(panels, _TITLES, np.moveaxis(table, 2, 0), strict=True):
        finite = np.isfinite(values)
        shown = np.ma.masked_where(~finite | (values == 0), values)
        # A few extreme cells must not take up all the colours.
        low, high = np.percentile(shown.compressed(), [1, 99.9]) if shown.count() else (1e-3, 1)
        colours = matplotlib.colormaps["viridis"].with_extremes(bad="lightgrey")
        cells = axes.pcolormesh(columns, rows, shown, cmap=colours, norm=LogNorm(low, high))
        axes.pcolormesh(columns, rows, np.ma.masked_where(finite, finite), cmap=ListedColormap(["red"]))
        figure.colorbar(cells, extend="both", aspect=30, pad=0.02)
        axes.set(title=title, xlabel="update")
        axes.locator_params("x", integer=True)
    every = math.ceil(len(names) / _MOST_NAMES)
    panels[0].set_yticks(range(0, len(names), every), names[::every], fontsize=8)
    panels[0].invert_yaxis()
    figure.supxlabel("The layers nearest the loss are at the bottom. Grey is 0, and red is inf or NaN.", fontsize=9)
    return figure
