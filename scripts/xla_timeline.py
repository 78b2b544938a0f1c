"""Draw when the host traces and when an XLA device runs, with the step traced before or after the wait."""

import argparse
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor, nn
from updaters._xla.undoing import UndoingStepper

from updaters import UpdaterXla
from updaters.devices import import_xla

COLOURS = {
    "trace the rest": "silver",
    "trace the optimizer's step": "tab:orange",
    "wait for the last graph": "tab:red",
    "launch": "tab:purple",
    "run the graph": "tab:blue",
}
TRACE, STEP, WAIT, LAUNCH, RUN = COLOURS
WARM_UP, SHOWN = 5, 4


class Span(NamedTuple):
    name: str
    start: float
    end: float


class Recorder:
    """Times calls on the host. A second thread notes when each graph's loss is ready."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._launched: SimpleQueue[tuple[float, Tensor] | None] = SimpleQueue()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.spans.append(Span(name, start, time.perf_counter()))

    def launched(self, loss: Tensor) -> None:
        self._launched.put((time.perf_counter(), loss))

    def finish(self) -> list[Span]:
        self._launched.put(None)
        self._watcher.join()
        return self.spans

    def _watch(self) -> None:
        end = 0.0
        for start, loss in iter(self._launched.get, None):
            loss.to("cpu")
            start, end = max(start, end), time.perf_counter()
            self.spans.append(Span(RUN, start, end))


def record(args: argparse.Namespace, waits_first: bool) -> list[Span]:
    xla = import_xla()
    torch.manual_seed(0)
    layers = (layer for _ in range(args.layers) for layer in (nn.Linear(args.width, args.width), nn.Tanh()))
    model, inputs = nn.Sequential(*layers).to("xla"), torch.randn(args.batch_size, args.width).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    # A function of the user's makes the updater wait first, and this one changes nothing else.
    chosen = model.parameters if waits_first else None
    updater = UpdaterXla(model, optimizer, clip_value=1.0, clip_params_fn=chosen, scheduler=scheduler)
    for _ in range(WARM_UP):
        updater.apply(model(inputs).square().mean())
    xla.core.xla_model.wait_device_ops()

    recorder, launch, held = Recorder(), xla.sync, deque[object](maxlen=3)

    def launch_and_hold(**options: bool) -> None:
        # Freeing an input of a running graph makes the CPU runtime wait for that graph, in any training loop.
        held.append(xla._XLAC._get_tensors_xla_device_data_node(list(model.parameters())))
        with recorder.timing(LAUNCH):
            launch(**options)

    with (
        patch.object(UndoingStepper, "step", recorder.timing(STEP)(UndoingStepper.step)),
        patch.object(Tensor, "cpu", recorder.timing(WAIT)(Tensor.cpu)),
        patch.object(xla, "sync", launch_and_hold),
    ):
        for _ in range(args.steps):
            with recorder.timing(TRACE):
                recorder.launched(updater.apply(model(inputs).square().mean()).loss)
    return recorder.finish()


def draw(runs: dict[str, list[Span]], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (title, spans) in zip(figure.subplots(len(runs), sharex=True), runs.items(), strict=True):
        graphs = [span for span in spans if span.name == RUN]
        period = median(after.end - before.end for before, after in pairwise(graphs))
        idle = median(after.start - before.end for before, after in pairwise(graphs))
        title = f"{title}: {period * 1e3:.0f} ms per update, of which the device idles for {idle * 1e3:.0f} ms"
        print(title)
        origin = graphs[-SHOWN - 1].start
        for name, colour in COLOURS.items():
            bars = [((each.start - origin) * 1e3, (each.end - each.start) * 1e3) for each in spans if each.name == name]
            axes.broken_barh(bars, (-0.4 if name == RUN else 0.6, 0.8), color=colour, linewidth=0)
        axes.set_title(title, loc="left")
        axes.set_yticks([0, 1], ["device", "host"])
        axes.set_xlim(0, (graphs[-1].start - origin) * 1e3)
    axes.set_xlabel("ms")
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("xla-timeline.png"))
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if args.steps <= SHOWN:
        parser.error(f"--steps must be more than {SHOWN}, which is how many the picture shows.")
    draw({"Wait, then trace": record(args, True), "Trace, then wait": record(args, False)}, args.output)


if __name__ == "__main__":
    main()
