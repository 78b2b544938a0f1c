"""Random runs against a float64 reference that shares no code with the library."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import OPTIMIZERS, Weights, everything, stepped, through_a_file, values

SIZES = (3, 2)

calls = st.fixed_dictionaries(
    {
        # Eighths times a power of two are exact in both half types, so the backward pass adds no rounding.
        "gradient": st.lists(st.integers(-24, 24).map(lambda n: n / 8), min_size=5, max_size=5),
        "weight": st.sampled_from([0, 1, 2, 8, 64]),
        "accumulate": st.sampled_from([None, None, None, True, False]),
        "event": st.sampled_from([None] * 7 + ["nan", "veto", "raise", "flush", "resume", "resume"]),
    }
)
runs = st.fixed_dictionaries(
    {
        "optimizer": st.sampled_from(sorted(OPTIMIZERS)),
        "dtype": st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
        "clip": st.sampled_from([None, ("norm", 2.0), ("norm", 1.0), ("norm", math.inf), ("value", 2.0), ("agc", 2.0)]),
        "accum_steps": st.integers(1, 3),
        "mode": st.sampled_from([None, "sum", "mean", "weighted"]),
        "fuse": st.sampled_from([True, "torch", False]),
        "scheduler": st.booleans(),
        "transform": st.booleans(),
        "calls": st.lists(calls, min_size=4, max_size=12),
    }
)


def start(dtype):
    return Weights(torch.tensor([1.0, -2.0, 0.5], dtype=dtype), torch.tensor([0.25, 3.0], dtype=dtype))


class Reference:
    def __init__(self, run):
        self.run, self.model, self.window, self.updates = run, start(torch.float64), [], 0
        self.optimizer = OPTIMIZERS[run["optimizer"]](self.model.parameters())

    def update(self, vetoed):
        """Returns whether the update was skipped, and the norm."""
        mode, (weights, gradients), self.window = self.run["mode"], zip(*self.window, strict=True), []
        total = sum(weight * gradient for weight, gradient in zip(weights, gradients, strict=True))
        if mode in ("mean", "weighted") or (mode is None and self.run["accum_steps"] > 1):
            total = total / (sum(weights) or 1)
        clip, order = self.run["clip"] or (None, 2.0)
        norm = torch.linalg.vector_norm(total, order).item()
        if vetoed or not sum(weights) or math.isnan(norm):
            return True, norm
        for parameter, gradient in zip(self.model.w, total.split(SIZES), strict=True):
            if clip == "norm":
                gradient = gradient * min(1, 0.75 / (norm + 1e-6))
            elif clip == "value":
                gradient = gradient.clamp(-0.75, 0.75)
            elif clip == "agc":
                gradient = gradient * min(1, 0.75 * parameter.norm().item() / max(gradient.norm().item(), 1e-6))
            parameter.grad = gradient
        self.optimizer.step()
        self.updates += 1
        if self.run["scheduler"]:
            self.optimizer.param_groups[0]["lr"] *= 0.8
        return False, norm


def check(kind, run):
    event = None

    def transform(grads):
        if event == "raise":
            raise KeyError
        return event == "veto"

    def build():
        clip, order = run["clip"] or (None, 2.0)
        updater = kind.build(
            start(run["dtype"]),
            run["optimizer"],
            clip_fn=clip,
            clip_value=clip and 0.75,
            norm_type=order,
            reduction=run["mode"] if run["mode"] != "weighted" else None,
            transforms=[transform] * run["transform"],
            **{name: run[name] for name in ("accum_steps", "fuse")},
        )
        if run["scheduler"]:
            updater.scheduler = torch.optim.lr_scheduler.ExponentialLR(updater.optimizer, 0.8)
        return updater

    def compare(result):
        skipped, norm = reference.update(vetoed=run["transform"] and event == "veto")
        assert (values(result.skipped), values(result.nonfinite)) == (skipped, math.isnan(norm))
        assert values(result.grad_norm) == pytest.approx(norm, rel=1e-4, abs=1e-6, nan_ok=True)

    updater, reference = build(), Reference(run)
    for call in run["calls"]:
        event, accumulate = call["event"], call["accumulate"]
        gradient = torch.tensor(call["gradient"], dtype=torch.float64)
        if event == "nan":
            gradient[3] = math.nan
        weight = call["weight"] if run["mode"] == "weighted" else None
        loss = updater.model(*gradient.split(SIZES))
        if event == "raise":
            # In the middle of the update where there is a transform, else in the middle of the backward pass.
            if not run["transform"]:
                loss.register_hook(transform)
            with pytest.raises(KeyError):
                updater.apply(loss, False, weight=weight)
            updater.reset()
            reference.window = []
            continue
        result = updater.apply(loss, accumulate, weight=weight)
        reference.window.append((1 if weight is None else weight, gradient))
        full = len(reference.window) >= run["accum_steps"] if accumulate is None else not accumulate
        assert result.accumulated is not full
        if full or (event == "flush" and (result := updater.flush())):
            compare(result)
        if event == "resume":
            saved, updater = through_a_file(everything(updater)), build()
            updater.load_state_dict(saved["updater"])
            updater.model.load_state_dict(saved["model"])
    event = None
    if result := updater.flush():
        compare(result)

    assert not reference.window
    assert updater.num_updates == reference.updates
    for master, weight, expected in zip(stepped(updater), updater.model.w, reference.model.w, strict=True):
        assert values(master) == pytest.approx(values(expected), abs=1e-10 if master.dtype is torch.float64 else 5e-5)
        assert values(weight) == values(master.detach().cpu().to(weight.dtype))


@pytest.mark.every_class
@pytest.mark.any_torch
def test_any_run_equals_the_float64_reference(kind):
    on_xla = kind.device == "xla"  # It compiles for each example, and keeps its scalars in float32.

    @settings(max_examples=15 if on_xla else 120, derandomize=True, database=None, deadline=None)
    @given(runs.filter(lambda run: not (on_xla and run["dtype"] is torch.float64)))
    def random_run(run):
        check(kind, run)

    random_run()
