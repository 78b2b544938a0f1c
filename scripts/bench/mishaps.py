"""What is left of a small run after a kill, a flipped bit or a SIGTERM. The functions fork, so they need one thread."""

import mmap
import os
import random
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from updaters import Updater

Ranks = list[int]
"""The ids of some forked processes."""


def _build(seed: int, dropout: float = 0.0) -> Updater:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(dropout), nn.Linear(64, 8)).bfloat16()
    group = dist.group.WORLD if dist.is_initialized() else None
    return Updater(model, torch.optim.AdamW(model.parameters()), process_group=group, shard_state=True)


def _step(updater: Updater, inputs: Tensor | None = None) -> None:
    """By default all ranks have the same batch, so that the run is that of one process."""
    inputs = torch.arange(8.0).add(updater.num_updates).sin() if inputs is None else inputs
    updater.apply(updater.model(inputs.bfloat16()).float().square().mean())


def _flat(updater: Updater) -> Tensor:
    """The precise weights and Adam's state."""
    optimizer: Any = updater.optimizer
    states = [optimizer.state[each] for each in updater.model.parameters()]
    tensors = [*updater.export_weights().values(), *(state[key] for state in states for key in sorted(state))]
    return torch.cat([tensor.flatten() for tensor in tensors])


def _fork(work: Callable[[], object], count: int, store: Path) -> Ranks:
    store.unlink(missing_ok=True)
    children = []
    for rank in range(count):
        if not (child := os.fork()):
            try:
                if count > 1:
                    dist.init_process_group("gloo", f"file://{store}", world_size=count, rank=rank)
                work()
                os._exit(0)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        children.append(child)
    return children


def _wait_until(is_done: Callable[[], object], children: Ranks) -> None:
    deadline = time.monotonic() + 60
    while not is_done():
        if time.monotonic() > deadline:
            _kill(children)
            raise RuntimeError("The ranks made no progress for a minute.")
        time.sleep(0.001)


def _kill(children: Ranks) -> None:
    for signalled in (signal.SIGSTOP, signal.SIGKILL):  # So that no rank lives to complain of the other's end.
        for child in children:
            os.kill(child, signalled)
    for child in children:
        os.waitpid(child, 0)


def kill_saves(kills: int, ranks: int, background: bool, seed: int = 0) -> Counter[str]:
    """The ranks do little else than save, with `keep=2` in every other round. Counts what each kill has left."""
    chance, counts, reference, resumed = random.Random(seed), Counter[str](), _build(0), _build(1)
    progress = memoryview(mmap.mmap(-1, 16)).cast("q")  # The counts at which a save has last begun, and last ended.
    states: dict[int, Tensor] = {}

    def go_on(folder: Path, keep: int | None) -> None:
        (updater := _build(2)).load(folder)
        while True:
            _step(updater)
            progress[0] = count = updater.num_updates
            if future := updater.save(folder, {"count": count}, background=background, keep=keep):
                _step(updater)
                future.result()
            progress[1] = count

    with TemporaryDirectory() as name:
        _step(reference)
        states[1] = _flat(reference)
        for keep in (None, 2):
            reference.save(Path(name, str(keep)), {"count": 1}, keep=keep)
        for round_ in range(kills):
            folder, progress[0], progress[1] = Path(name, str(keep := (None, 2)[round_ % 2])), 0, 0
            children = _fork(partial(go_on, folder, keep), ranks, Path(name, "store"))
            _wait_until(lambda: progress[0], children)
            start = time.monotonic()
            _wait_until(lambda: progress[1], children)
            time.sleep(chance.uniform(0, time.monotonic() - start))
            _kill(children)
            try:
                count = resumed.load(folder)["count"]
            except (ValueError, OSError):
                count = 0
            while reference.num_updates < count:
                _step(reference)
                states[reference.num_updates] = _flat(reference)
            whole = count >= progress[1] and count == resumed.num_updates and torch.equal(_flat(resumed), states[count])
            counts["neither" if not whole else "old" if count < progress[0] else "new"] += 1
    return counts


def flip_bits(flips: int, seed: int = 0) -> Counter[str]:
    """Each is in one of the folder's files, which are equally likely. Counts what the loads have made of them."""
    chance, counts, saved, live = random.Random(seed), Counter[str](), _build(0), _build(1)
    for updater in (saved, saved, live):
        _step(updater)
    before = _flat(live)
    with TemporaryDirectory() as name:
        saved.save(name, {"count": 2})
        files = {path: path.read_bytes() for path in sorted(Path(name).iterdir())}
        for path in chance.choices(list(files), k=flips):
            data = bytearray(files[path])
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            path.write_bytes(data)
            try:
                live.load(name)
                counts["loaded"] += 1
            except ValueError as error:
                is_clean = (
                    "damaged" in str(error) and f" {path.name} " in str(error) and torch.equal(_flat(live), before)
                )
                counts["refused" if is_clean else "other"] += 1
            path.write_bytes(files[path])
    return counts


def stop_and_resume(updates: int, seed: int = 0) -> tuple[list[int], bool]:
    """Two ranks with dropout and random batches of their own. The second gets a SIGTERM from outside.

    Returns the count at which each stopped, and whether the resumed run ends bit for bit like an unbroken one.
    """
    counts = memoryview(mmap.mmap(-1, 16)).cast("q")

    def train(folder: Path, pause: float) -> None:
        updater, rank = _build(0, dropout=0.5), dist.get_rank()
        signal.signal(signal.SIGTERM, lambda *_: updater.request_stop())
        torch.manual_seed(seed + rank)
        if folder.exists():
            updater.load(folder)
        while updater.num_updates < updates and not updater.should_stop:
            _step(updater, torch.randn(4, 8))
            counts[rank] = updater.num_updates
            time.sleep(pause)
            if updater.should_stop or updater.num_updates % 10 == 0 or updater.num_updates == updates:
                saving = updater.save(folder, keep=3, background=True)
        saving.result()  # type: ignore[union-attr]

    def finish(children: Ranks) -> None:
        if any(codes := [os.waitpid(child, 0)[1] for child in children]):
            raise RuntimeError(f"The ranks ended with {codes}.")

    with TemporaryDirectory() as name:
        store, stopped, unbroken = (Path(name, each) for each in ("store", "stopped", "unbroken"))
        children = _fork(partial(train, stopped, 0.02), 2, store)
        moment = random.Random(seed).randint(1, updates // 2)
        _wait_until(lambda: counts[1] >= moment, children)
        os.kill(children[1], signal.SIGTERM)
        finish(children)
        stopped_at, ends = counts.tolist(), []
        for folder in (stopped, unbroken):
            finish(_fork(partial(train, folder, 0.0), 2, store))
            (updater := _build(1)).load(folder)
            ends.append(_flat(updater))
    return stopped_at, torch.equal(*ends)
