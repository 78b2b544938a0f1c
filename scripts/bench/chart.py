"""The charts of the update phase and of memory."""

from pathlib import Path
from statistics import median, quantiles

from matplotlib.figure import Figure

from .contenders import FLOOR, OURS
from .timing import Times


def update_phase(races: dict[str, dict[str, Times]], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, len(races), sharey=True, squeeze=False)[0]
    for axes, (model, times) in zip(panels, races.items(), strict=True):
        for name, each in reversed(times.items()):
            milliseconds = [seconds * 1e3 for seconds in each.update]
            middle, (low, _, high) = median(milliseconds), quantiles(milliseconds, n=4)
            colour = "tab:blue" if name.startswith(OURS) else "tab:green" if name == FLOOR else "silver"
            axes.barh(name, middle, xerr=[[middle - low], [high - middle]], color=colour)
        axes.set(title=model, xlabel="update phase, ms (median and quartiles)")
    figure.savefig(path, dpi=90)


def memory(peaks: dict[str, dict[str, float]], path: Path) -> None:
    """`peaks` has bytes per parameter, by the kind of weights and then by the updater's setting."""
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    settings = list(next(iter(peaks.values())))
    for index, (setting, colour) in enumerate(zip(settings, ("silver", "tab:blue", "tab:orange"), strict=True)):
        places = [row + 0.27 * (index - 1) for row in range(len(peaks))]
        bars = axes.barh(places, [each[setting] for each in peaks.values()], 0.25, color=colour, label=setting)
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(range(len(peaks)), list(peaks))
    axes.set(xlabel="peak bytes per parameter with AdamW")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    figure.legend(loc="outside upper center", ncols=len(settings), frameon=False)
    figure.savefig(path, dpi=90)
