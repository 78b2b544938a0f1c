"""Running one function on each device: alone, under torchrun, or on every XLA device."""

import os
import random
import threading
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from updaters import resolve_device
from updaters._devices.xla_runtime import cut_xla_graph, import_xla
from updaters.devices import best_type

from .errors import blame

T = TypeVar("T")

_SEEDING = threading.Lock()  # XLA replicas can be threads of one process, with one generator.


@dataclass
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with _SEEDING:
            self.seed(seed)
            yield

    def seed(self, seed: int) -> None:
        random.seed(seed)
        torch.manual_seed(seed)
        if self.device.type == "xla":
            import_xla().manual_seed(seed)

    def wrap(self, model: nn.Module) -> nn.Module:
        """XLA replicas need no wrapper."""
        return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model

    def from_first(self, value: T) -> T:
        """The first rank's value, under torchrun."""
        values = [value]
        if dist.is_initialized():
            dist.broadcast_object_list(values)
        return values[0]

    def batches(self, loader: Any) -> Iterable[Any]:
        """The loader's batches, on the device."""
        for batch in loader:
            yield [tensor.to(self.device, non_blocking=self.device.type == "cuda") for tensor in batch]
            if self.device.type == "xla":
                cut_xla_graph()  # Evaluation has no updater to cut its graph.

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks."""
        if self.device.type == "xla":
            if self.size > 1:
                import_xla().core.xla_model.all_reduce("sum", tensors)
            cut_xla_graph()
        elif self.size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def share_statistics(self, model: nn.Module) -> None:
        """Average BatchNorm's statistics, so that every rank evaluates the model that is saved."""
        buffers = [buffer for name, buffer in model.named_buffers() if ".running_" in f".{name}"]
        if self.size > 1 and buffers:
            torch._foreach_div_(buffers, self.size)
            self.add_up(buffers)


Main = Callable[[Namespace, Ranks], None]


def launch(main: Main, args: Namespace) -> None:
    if (best_type() if args.device == "auto" else args.device) == "xla":
        with blame("--device xla"):
            xla = import_xla()
        if xla.runtime.device_type() != "CPU" or int(os.environ.get("CPU_NUM_DEVICES", 1)) > 1:
            xla.launch(_on_xla_device, args=(main, args))
            return
    with blame(f"--device {args.device}"):
        device = resolve_device(args.device)
        if device.type == "cuda":
            device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', device.index or 0)}")
            torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        main(args, Ranks(device))
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        main(args, Ranks(device, dist.get_rank(), dist.get_world_size()))
    finally:
        dist.destroy_process_group()


def _on_xla_device(_: int, main: Main, args: Namespace) -> None:
    xla = import_xla()
    main(args, Ranks(xla.device(), xla.runtime.global_ordinal(), xla.runtime.world_size()))
