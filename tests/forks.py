"""New processes that start at once, because they are forked from a server that has made the slow imports.

Use `programs.python` where the imports, the interpreter's exit or a variable that is read at the start are under test.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

LIMIT = 240
# The library is not among these, so each process imports it and checks its kernels anew.
SLOW_IMPORTS = ["pytest", "timm", "torch._dynamo"]
SLOW_IMPORTS += [f"torch.distributed.{name}" for name in ("checkpoint", "fsdp", "pipelining")]

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(SLOW_IMPORTS)


def settle():
    """The first call in a forked process."""
    gc.freeze()  # A collection would copy every page that the process shares with the server.
    torch.set_num_threads(1)
    # torch 2.9 would compile its guards for dynamic shapes, after probing the CPU in six more processes.
    torch._dynamo.config.enable_cpp_symbolic_shape_guards = False
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def in_a_fork(function, *arguments, **keywords):
    """What the function returns in a process of its own."""
    with ProcessPoolExecutor(1, SERVER, settle) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def _run(script, arguments, variables, folder):
    settle()
    os.setsid()
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(variables)
    sys.argv = [str(each) for each in (script, *arguments)]
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")


class Job:
    """The processes of one script, and what they have printed."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        for name in ("out", "err"):
            (folder / name).touch()

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def err(self):
        return (self.folder / "err").read_text()

    def is_running(self):
        return all(each.is_alive() for each in self.processes)

    def wait(self):
        """The exit status. As under torchrun, the first process that fails ends the job."""
        running, deadline = {each.sentinel: each for each in self.processes}, time.monotonic() + LIMIT
        while running:
            ended = wait(list(running), deadline - time.monotonic())
            assert ended, f"The job hung for {LIMIT} s.\n{self.err[-4000:]}"
            for process in map(running.pop, ended):
                process.join()
                if process.exitcode:
                    return process.exitcode
        return 0

    def kill(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its children.
            process.kill()
            process.join()


def _as_under_torchrun(rank, ranks, store):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables |= {"MASTER_ADDR": store.host, "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    return {name: str(value) for name, value in variables.items()}


@contextmanager
def forked(script, *arguments, ranks=1, **variables):
    """Starts a script. Several `ranks` get the variables and the store that torchrun would give them."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        job = Job(Path(folder))
        stack.callback(job.kill)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True) if ranks > 1 else None
        for rank in range(ranks):
            own = variables | (_as_under_torchrun(rank, ranks, store) if ranks > 1 else {})
            process = SERVER.Process(target=_run, args=(script, arguments, own, job.folder))
            process.start()
            job.processes.append(process)
        yield job


def output_of(script, *arguments, status=0, **options):
    """The standard output of a script that must end with this status."""
    with forked(script, *arguments, **options) as job:
        assert job.wait() == status, job.out + job.err[-4000:]
        return job.out
