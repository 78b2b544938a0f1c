"""On two ranks, this runs the self-test once for each fault, on few cases. `### fault` comes before its output."""

from datetime import timedelta
from functools import partial

import pytest
import torch
from broken import on_matrices

from updaters import Updater, create_updater
from updaters._health.replicas import ReplicaCheck
from updaters._kernels import native
from updaters._ranks import exchange, owners
from updaters._run import pipeline, run
from updaters._selftest import cases, check, speed
from updaters._selftest.machine import find_machine
from updaters._step import muon
from updaters._weights.masters.masters import Masters
from updaters._weights.placement import Placement

machine = find_machine("cpu")
speed.sizes = lambda machine: (2, 4096)  # No time is looked at.


def only(patch, precision, step, *ways):
    chosen = [cases.Case(x, step, way) for x in cases.PRECISIONS if x.name == precision for way in ways]
    patch.setattr(check, "sharded_cases", lambda: chosen)


def after(patch, owner, name, more):
    method = getattr(owner, name)
    patch.setattr(owner, name, lambda self, *args: (method(self, *args), more(self))[0])


def kernel_on_rank_1(patch):
    patch.setattr(check, "whole_cases", lambda: [cases.Case(cases.PRECISIONS[0], x) for x in ("torch", "kernels")])
    patch.setattr(check, "sharded_cases", list)
    patch.setattr(ReplicaCheck, "compare", lambda *_: None)  # Or rank 0 would have an error of its own.
    if machine.rank == 1:
        patch.setattr(native, "step", on_matrices)


def one_flipped_bit(patch):
    """The library's own check is off, so the self-test must see it."""

    def share_and_flip(run, update):
        share(run, update)
        run.parameters.model.heads[1].bias.view(torch.int32)[7] ^= machine.rank

    share = pipeline.share
    patch.setattr(ReplicaCheck, "compare", lambda *_: None)
    patch.setattr(pipeline, "share", share_and_flip)


def state_on_all_ranks(patch):
    patch.setattr(run, "find_placement", lambda *_: Placement())


def masters_on_all_ranks(patch):
    only(patch, "bf16-true", "kernels", cases.DDP)
    patch.setattr(machine, "shared_folder", None)  # A save would stumble over them first.
    after(patch, Masters, "follow", lambda self: self.storages.extend(self.remote))


def one_owner(patch):
    patch.setattr(owners, "assign_evenly", lambda params, table, *_: table.update({id(x): (x, 0) for x in params}))


def no_average(patch):
    only(patch, "bf16-true", "kernels", cases.DDP, cases.GROUP)
    patch.setattr(exchange.OwnerExchange, "_add_up", lambda self, target, rows: target.add_(rows[self._rank]))


def no_skip(patch):
    patch.setattr(machine, "shared_folder", None)  # A load would warn of the NaN first.
    patch.setattr(cases, "create_updater", partial(create_updater, skip_nonfinite=False))


def muon_a_tenth_too_fast(patch):
    only(patch, "bf16-true", "8-bit", cases.GROUP)
    adjust = muon._adjust_lr
    patch.setattr(muon, "_adjust_lr", lambda *args: 1.1 * adjust(*args))


def load_forgets_on_rank_1(patch):
    def forget(self):
        for state in self.optimizer[-1].state.values() if machine.rank == 1 else ():
            state["exp_avg"].zero_()

    after(patch, Updater, "load", forget)


def no_shared_folder(patch):
    """Not a fault: so it is on several machines."""
    patch.setattr(machine, "shared_folder", None)


def rank_1_raises_alone(patch):
    """It ends the job, so it comes last."""
    patch.setattr(check, "_PATIENCE", timedelta(seconds=0.2))
    if machine.rank == 1:
        patch.setattr(owners.Owners, "send_weights", lambda *_: 1 / 0)


FAULTS = [
    kernel_on_rank_1,
    one_flipped_bit,
    state_on_all_ranks,
    masters_on_all_ranks,
    one_owner,
    no_average,
    no_skip,
    muon_a_tenth_too_fast,
    load_forgets_on_rank_1,
    no_shared_folder,
    rank_1_raises_alone,
]

with machine.process_group():
    for fault in FAULTS:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(check, "whole_cases", list)
            only(patch, "fp32", "plain", cases.GROUP)
            fault(patch)
            if machine.rank == 0:
                print("###", fault.__name__, flush=True)
            passed = check.check(machine)
            assert passed == (fault is no_shared_folder), fault
