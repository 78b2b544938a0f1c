"""Random programs give the result of the plain float64 loop, on every class and with every storage."""

import copy
import io
import math
import random

import pytest
import torch
from timm.utils import ModelEmaV3
from torch.optim.lr_scheduler import ExponentialLR

from helpers import Weights, no_warning, push, values

SIZE = 4096  # The first weight is large enough for 8 bits, and the second is not.
ACTIONS = ["update"] * 5 + ["nan"] * 2
ACTIONS += ["write", "clamp", "rate", "halve", "decay", "group", "freeze", "pop", "moment"]
ACTIONS += ["count", "schedule", "ema", "resume", "usual"]


class Plain:
    """The reference. The program is written against this class, and `Updated` overrides how it trains and saves."""

    def __init__(self, groups=1):
        self.model = self.place(Weights(torch.ones(SIZE), [1.0], [1.0]))
        self.optimizer = torch.optim.SGD(self.model.w[:2], lr=0.125, momentum=0.5)
        if groups == 2:
            self.add_group()
        self.scheduler, self.updates = ExponentialLR(self.optimizer, 0.875), 0
        self.ema = ModelEmaV3(self.model, decay=0.5, foreach=False)

    def place(self, model):
        return model.double()

    def add_group(self):
        self.optimizer.add_param_group({"params": [self.model.w[2]], "lr": 0.0625, "initial_lr": 0.0625})

    def update(self, slope):
        if math.isfinite(slope):
            self.model(slope, slope, slope).backward()
            self.optimizer.step()
            self.model.zero_grad()
            self.scheduler.step()
            self.updates += 1
            self.ema.update(self.model, step=self.updates)

    def count(self):
        return self.updates

    def resumed(self, usual_way):
        return self


class Updated(Plain):
    def __init__(self, kind, dtype, fields, groups=1):
        self.setting = kind, dtype, fields
        super().__init__(groups)
        self.groups = self.optimizer.param_groups
        self.updater = kind.build(
            self.model, lambda _: self.optimizer, scheduler=self.scheduler, ema=self.ema.float(), **fields
        )

    def place(self, model):
        return model.to(self.setting[0].device, self.setting[1])

    def update(self, slope):
        for _ in range(self.updater.accum_steps):
            push(self.updater, slope, slope, slope if len(self.groups) == 2 else None)

    def count(self):
        return self.updater.num_updates

    def resumed(self, usual_way):
        names = ("model", "optimizer", "scheduler", "ema") if usual_way else ("model", "updater")
        torch.save([copy.deepcopy(getattr(self, name).state_dict()) for name in names], file := io.BytesIO())
        new = Updated(*self.setting, groups=len(self.groups))
        for name, state in zip(names, torch.load(io.BytesIO(file.getvalue()), weights_only=False), strict=True):
            getattr(new, name).load_state_dict(state)
        new.updater.num_updates, new.groups = self.count(), new.optimizer.param_groups
        new.model.w[1].requires_grad_(self.model.w[1].requires_grad)
        return new


def play(run, seed, length):
    """Returns all that the program has read."""
    chance, seen = random.Random(seed), []
    for time, action in enumerate([*chance.choices(ACTIONS, k=length), "update", "count", "ema"], 4):
        number, at = chance.choice([-1.0, -0.5, 0.5, 2.0]), chance.randrange(2)
        if action in ("update", "nan"):  # Nothing is read before it, which would settle the last one.
            run.update(number if action == "update" else math.nan)
            continue
        if action == "schedule":
            seen.append(run.scheduler.state_dict()["last_epoch"])
        groups, state = run.optimizer.param_groups, run.optimizer.state
        weight = groups[0]["params"][at]
        if action == "write":
            weight.data.fill_(time)  # A new value. To write the one that a half weight has keeps its digits.
        elif action == "clamp":
            weight.data.add_(100).clamp_(max=-time)
        elif action == "rate":
            groups[-1]["lr"] = abs(number) / 8
        elif action == "halve":
            groups[0]["lr"] /= 2
        elif action == "decay":
            groups[0]["weight_decay"] = abs(number) / 4
        elif action == "group" and len(groups) == 1:
            run.add_group()
        elif action == "freeze":
            groups[0]["params"][1].requires_grad_(number > 0)
        elif action == "pop":
            state.pop(weight, None)
        elif action == "moment":
            state[weight]["momentum_buffer"] = torch.full_like(weight, number)
        elif action == "count":
            seen.append(run.count())
        elif action == "ema":
            seen += [values(each.mean()) for each in run.ema.module.w]
        elif action in ("resume", "usual"):
            run = run.resumed(usual_way=action == "usual")
    precise = run.updater.export_weights() if isinstance(run, Updated) else run.model.state_dict()
    return [*seen, *(values(each.mean()) for each in precise.values()), run.optimizer.param_groups[0]["lr"]]


@no_warning
@pytest.mark.every_class
@pytest.mark.any_torch
@pytest.mark.filterwarnings("ignore:Detected call", "ignore:Seems like")
@pytest.mark.parametrize(("dtype", "bits"), [(x, y) for x in (torch.float32, torch.bfloat16) for y in (32, 8)], ids=str)
def test_they_give_one_result(kind, dtype, bits):
    if bits == 8:
        kind.not_on_xla("XLA has no 8-bit state")
    # 8-bit momentum is good to 1%, and to drop an entry of the state rounds its weight to bfloat16.
    tolerance = 1e-5 if bits == 32 else 0.02
    for seed in range(2 if kind.device == "xla" else 25):
        run = Updated(kind, dtype, {"state_bits": bits, "accum_steps": 1 + seed % 2})
        expected = pytest.approx(play(Plain(), seed, 16), abs=tolerance, rel=tolerance / 4)
        assert play(run, seed, 16) == expected, seed
