"""The device under test, and the other ranks of a `torchrun` job."""

import json
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._devices.xla_runtime import import_xla
from ..devices import resolve_device

_TIMEOUT = timedelta(minutes=3)


def find_machine(name: str) -> "Machine":
    device = resolve_device(name)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "meta":
        raise ValueError("device='meta' holds no values to check. Pass 'auto' for the best device that does.")
    if device.type == "cpu":
        return Machine(device, rank, ranks)
    if device.type == "xla":
        if ranks > 1:
            raise ValueError("On XLA the self-test checks one device. Run it without torchrun.")
        return XlaMachine(device)
    if ranks > 1:
        device = resolve_device(f"{device.type}:{os.environ.get('LOCAL_RANK', 0)}")
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
    return (CudaMachine if device.type == "cuda" else Machine)(device, rank, ranks)


@dataclass
class Machine:
    """The CPU, or any other eager device."""

    device: torch.device
    rank: int = 0
    ranks: int = 1
    shared_folder: Path | None = None
    """An empty folder that all of several ranks see, if there is one."""
    _exchanges: int = 0

    def describe(self) -> str:
        if self.device.type != "cpu":
            return str(self.device)
        instructions = torch.backends.cpu.get_cpu_capability()
        return f"cpu ({platform.machine()}, {instructions}, {torch.get_num_threads()} thread(s))"

    def runs_on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def wait(self) -> None:
        """Return when the device has finished its work."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def device_ms(self, work: Callable[[], object], host_ms: float) -> float | None:
        """The device's time for `work()`. Matrix products keep it busy until the host has queued all of that."""
        with suppress(RuntimeError):  # Not every accelerator has events that can be timed.
            if self.device.type != "cpu":
                start, end = (torch.Event(self.device, enable_timing=True) for _ in range(2))
                square = torch.ones(2048, 2048, device=self.device)
                product_ms = min(repeat(lambda: square.mm(square)[0, 0].item(), number=1, repeat=3)) * 1e3
                for _ in range(1 + int(min(3 * host_ms, 100) / product_ms)):
                    square.mm(square)
                start.record()
                work()
                end.record()
                self.wait()  # On MPS, `elapsed_time` can hang after `end.synchronize()`.
                return start.elapsed_time(end)
        return None

    def count_host_reads(self, work: Callable[[], object]) -> int | None:
        """How often `work()` waits for a value from the device, or None where that cannot be counted."""
        return None

    @contextmanager
    def process_group(self) -> Iterator[None]:
        if self.ranks == 1:
            yield
            return
        dist.init_process_group(dist.get_default_backend_for_device(self.device), timeout=_TIMEOUT)
        with ExitStack() as stack:
            stack.callback(dist.destroy_process_group)
            name = stack.enter_context(TemporaryDirectory(prefix="updaters-check-")) if self.rank == 0 else None
            folder = Path(self.gather(name)[0])
            self.shared_folder = folder if all(self.gather(folder.is_dir())) else None
            yield
            # The first rank may hold the store, so it stays until all have read the last verdict.
            dist.all_reduce(torch.zeros(1, device=self.device))
            self.wait()

    def wrap(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model) if self.ranks > 1 else model

    def gather(self, value: object, timeout: timedelta | None = None) -> list[Any]:
        """Every rank's value, as JSON gives it back, or `DistStoreError` if a rank is too late.

        It goes through the job's store. A collective could be paired with one in which another rank still waits.
        """
        if self.ranks == 1:
            return [value]
        self._exchanges += 1
        store = dist.distributed_c10d._get_default_group().get_group_store()
        keys = [f"updaters-check/{self._exchanges}/{rank}" for rank in range(self.ranks)]
        store.set(keys[self.rank], json.dumps(value))
        store.wait(keys, timeout or _TIMEOUT)
        return [json.loads(store.get(key)) for key in keys]


class CudaMachine(Machine):
    def describe(self) -> str:
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"{self.device} ({torch.cuda.get_device_name(self.device)}, {runtime})"

    def count_host_reads(self, work: Callable[[], object]) -> int:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return sum("called a synchronizing" in str(each.message) for each in caught)


class XlaMachine(Machine):
    def describe(self) -> str:
        return f"{self.device} ({import_xla().runtime.device_type()} runtime, torch_xla {import_xla().__version__})"

    def runs_on_cpu(self) -> bool:
        return import_xla().runtime.device_type() == "CPU"

    def wait(self) -> None:
        import_xla().sync()
        import_xla().core.xla_model.wait_device_ops()

    def device_ms(self, work: Callable[[], object], host_ms: float) -> float:
        return self._count_and_nanoseconds("ExecuteTime", work)[1] / 1e6

    def count_host_reads(self, work: Callable[[], object]) -> int:
        return self._count_and_nanoseconds("TransferFromDeviceTime", work)[0]

    def _count_and_nanoseconds(self, name: str, work: Callable[[], object]) -> tuple[int, float]:
        from torch_xla.debug import metrics

        metrics.clear_metrics()
        work()
        self.wait()
        return (metrics.metric_data(name) or (0, 0.0))[:2]
