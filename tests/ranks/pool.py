"""Real processes over gloo on the loopback address, started once and handed one test after another."""

import datetime
import queue
import traceback

import pytest
import torch
import torch.distributed as dist

from forks import SERVER, settle

LIMIT = 90


def _serve(rank, size, store, tasks, answers):
    settle()
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=LIMIT), size, rank)
    for function, arguments in iter(tasks.get, None):
        try:
            torch.manual_seed(0)
            function(*arguments)
            answers.put(None)
        except BaseException:
            answers.put(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    """Calling it runs `function(*arguments)` on every rank. A failure or a hang fails the test."""

    def __init__(self, size, folders):
        self.size, self.folders, self.processes = size, folders, []

    def __call__(self, function, *arguments):
        if not self.processes:
            self._start()
        for tasks in self.tasks:
            tasks.put((function, arguments))
        for _ in range(self.size):
            try:
                failure = self.answers.get(timeout=LIMIT)
            except queue.Empty:
                failure = f"a rank hung for {LIMIT} s"
            if failure:
                self.stop()  # The others may be waiting in a collective.
                pytest.fail(failure, pytrace=False)

    def _start(self):
        store = self.folders.mktemp("ranks") / "store"
        self.tasks, self.answers = [SERVER.Queue() for _ in range(self.size)], SERVER.Queue()
        for rank, tasks in enumerate(self.tasks):
            self.processes.append(SERVER.Process(target=_serve, args=(rank, self.size, store, tasks, self.answers)))
            self.processes[-1].start()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
