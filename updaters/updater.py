"""The public methods. The fields are in `_run/fields.py`, and the update itself is in `_run/pipeline.py`."""

import copy
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ._base.checks import brief, check_callable, check_count
from ._base.contexts import never_compiled
from ._base.optimizers import mean_rate
from ._base.scalars import Scalar
from ._devices.eager import Device
from ._run import checkpoints, training, weights
from ._run.fields import FIELDS, Fields, checked, is_fixed, likely_field
from ._run.precision import autocast
from ._run.run import CLOSED, Run
from .progress import Report
from .result import StepResult
from .scaler import LossScaler


@dataclass(eq=False, repr=False)
class Updater(Fields):
    """Does everything between a loss and the next forward pass, on the CPU or any other eager device.

    >>> model = torch.nn.Linear(2, 1)
    >>> updater = Updater(model, torch.optim.SGD(model.parameters(), lr=0.1), accum_steps=2)
    >>> [updater.apply(model(torch.ones(2)).sum()).accumulated for _ in range(2)]
    [True, False]
    """

    _device_class: ClassVar[type[Device]] = Device
    _scales: ClassVar[bool] = False

    def __post_init__(self) -> None:
        fields = Fields(**{name: checked(name, getattr(self, name)) for name in FIELDS})
        if fields.clip_fn is not None and fields.clip_value is None:
            raise ValueError(f"clip_fn={brief(fields.clip_fn)} needs a threshold. Pass clip_value too.")
        if fields.scaler_kwargs is not None and not self._scales:
            raise ValueError(
                f"scaler_kwargs={brief(fields.scaler_kwargs)} was given, but this class has no scaler. Use one whose "
                "name ends in WithScaler, or create_updater."
            )
        self._run = Run(fields, self._device_class, LossScaler(**fields.scaler_kwargs or {}) if self._scales else None)
        vars(self).update(vars(fields))

    # Training.

    @never_compiled
    def apply(
        self, loss: Tensor, accumulate: bool | None = None, *, weight: Scalar | None = None, **backward_kwargs: Any
    ) -> StepResult:
        """Add the loss's gradients to the window, and update once it is full.

        `accumulate=True` never updates, and `False` updates now. `weight` is the number of samples or tokens
        that the loss is the mean of. Other arguments go to `loss.backward`.
        """
        return training.apply(self._run, loss, accumulate, weight, backward_kwargs)

    @never_compiled
    def apply_closure(self, closure: Callable[[], Tensor]) -> StepResult:
        """Update with an optimizer that evaluates the loss itself. `closure()` only returns the loss."""
        return training.apply_closure(self._run, closure)

    @never_compiled
    def apply_gradients(self, loss: Tensor | None = None) -> StepResult:
        """Update from the gradients that are already in `.grad`, and divide them by nothing. `loss` is reported."""
        return training.apply_gradients(self._run, loss)

    @never_compiled
    def flush(self) -> StepResult | None:
        """End a short window with an update, if one is open, and run all deferred work."""
        return training.flush(self._run)

    @never_compiled
    def reset(self) -> None:
        """Drop the gradients and the open window, and any inf or NaN that it left in BatchNorm's statistics."""
        training.reset(self._run)

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for the forward pass."""
        self._run.stats.before_forward()
        return autocast(str(self.precision), self._run.torch_device)

    def no_sync(self) -> AbstractContextManager[None]:
        """Around the forward pass of a micro-batch that goes in with `accumulate=True`, spares DDP a reduction."""
        return self._run.reducer.no_sync()

    def close(self) -> None:
        """Flush, and give the optimizer back as plain torch would have it. Extra digits and averages are dropped."""
        self.flush()
        if self._run.refusal != CLOSED:
            self._run.close()

    # Looking at the run.

    @never_compiled
    def after_step(self, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn(*args)` with the values that the tensors have now: at once, or if deferred, without a stall."""
        check_callable("fn", fn)
        if self.after_step_closure:
            self._run.defer(fn, args)
        else:
            fn(*args)

    def report(self) -> Report:
        """What this object has done so far. This may wait for the device."""
        self._run.post_step.settle()
        return self._run.monitor.report()

    def get_average_lr(self) -> float:
        """The mean over the groups that have a learning rate. With a scheduler, it waits as `num_updates` does."""
        if self.scheduler is not None:
            self._run.post_step.true_count()
        return float(mean_rate(self._run.optimizers))

    @property
    def num_updates(self) -> int:
        """The count of real updates. To read it waits for the last one, except inside a deferred `after_step`."""
        return self._run.post_step.true_count()

    @num_updates.setter
    def num_updates(self, count: int) -> None:
        check_count("num_updates", count, least=0)
        with self._run.access(closed_for="Assigning num_updates"):
            self._run.post_step.set_count(int(count), self.scheduler)

    @property
    def scaler(self) -> LossScaler | None:
        """The loss scaler, on the classes that have one."""
        return self._run.scaler

    @scaler.setter
    def scaler(self, scaler: LossScaler | None) -> None:
        self._run.set_scaler(scaler)

    @property
    def step_names(self) -> tuple[str, ...]:
        """For each optimizer, the step that it took last, or is expected to take: "kernels", "torch" or "plain"."""
        return self._run.step_names()

    # The weights.

    def export_weights(
        self, dtype: torch.dtype | None = None, *, average: int | None = None, rank0_only: bool = False
    ) -> dict[str, Any]:
        """A copy of the unwrapped model's `state_dict()`, whole and on the CPU, with all the digits that are kept.

        Trained half weights come as float32, unless a `dtype` is given. `average=0` gives that average in their place,
        as does a call inside `averaged()`, with the buffers as they are there.
        """
        return weights.export_weights(self._run, dtype, average, rank0_only)

    def import_weights(self, state: Mapping[str, Any], strict: bool = True) -> Any:
        """The reverse: all of `state`, or on an error none. It returns the keys that one side lacks, as torch does."""
        return weights.import_weights(self._run, state, strict)

    @never_compiled
    def edit_weights(self, fn: Callable[[str, Tensor], object]) -> None:
        """Call `fn(name, weight)` with each trained weight's precise value. What it leaves there is the new weight."""
        weights.edit_weights(self._run, fn)

    def sync_weights(self) -> None:
        """With `shard_state`, give all ranks an edit that the owners' optimizers made, as schedule-free's `eval()`."""
        weights.sync_weights(self._run)

    def averaged(self, index: int = 0) -> AbstractContextManager[None]:
        """In this block the model holds an average, for evaluation. Training then goes on as if it never had."""
        return weights.averaged(self._run, index)

    # Checkpoints.

    @never_compiled
    def save(
        self,
        folder: str | os.PathLike[str],
        extra: Mapping[str, Any] | None = None,
        *,
        background: bool = False,
        keep: int | None = None,
        frozen: bool = True,
    ) -> "Future[Path] | None":
        """Write the whole run to a folder, with the model and the caller's `extra`. Every rank must call it.

        `background=True` copies the run to the host, and returns a future of the checkpoint's path while a thread
        writes. `keep=3` writes to `folder/update-<num_updates>`, and deletes all but the last 3 there. `frozen=False`
        leaves out the parameters that the run has never trained.
        """
        return checkpoints.save(self._run, folder, extra, background, keep, frozen)

    @never_compiled
    def load(
        self, folder: str | os.PathLike[str], strict: bool = True, *, options: Literal["saved", "built"] | None = None
    ) -> Any:
        """Verify what `save` wrote last, resume from it, also on other ranks or wrappers, and return the `extra`.

        With `strict=False`, a weight, scheduler, EMA, average or transform that only one side has is a warning. If the
        optimizer was built with other options than in the saved run, `options` has to say whose win.
        """
        return checkpoints.load(self._run, folder, strict, options)

    def request_stop(self) -> None:
        """Have `should_stop` turn true within two updates. It is safe in a signal's handler, on any one rank."""
        self._run.stop_requested = True

    @property
    def should_stop(self) -> bool:
        """Whether to save and stop now. It turns true in an update, is the same on all ranks, and never waits."""
        return self._run.post_step.should_stop and not self._run.accumulator.window.count

    def state_dict(self) -> dict[str, Any]:
        """All that a bit-identical resume needs, but for the model. As in torch's, large tensors are no copies."""
        return checkpoints.save_state(self._run)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True, *, num_updates: int | None = None) -> None:
        """Load an updater's state, an optimizer's, or a timm checkpoint: all of it, or on ValueError none.

        With `strict=False`, a scheduler, EMA or transform that only one side has is a warning and no error.
        """
        checkpoints.load_state(self._run, state, strict, num_updates)

    # Assigning and copying.

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_run" in vars(self)
        if built and name in FIELDS:
            if is_fixed(name, getattr(self, name), value):
                return
            self._run.assign(name, value := checked(name, value))
        elif built and name == "loss_scale":
            raise AttributeError("loss_scale is an argument of create_updater. Assign a LossScaler to scaler instead.")
        elif built and name not in dir(self) and (meant := likely_field(name, ["num_updates", *FIELDS], 0.85)):
            raise AttributeError(f"An updater has no field {name}. Did you mean {meant}?")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._run.post_step.settle()
        return vars(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Updater":
        """An optimizer has one updater. So whoever copies a dataclass and keeps its fields gets this one back."""
        if memo.get(id(self.optimizer)) is self.optimizer:
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({type(self._run.parameters.model).__name__ if self.model is not None else None}, "
            f"{'+'.join(type(each).__name__ for each in self._run.optimizers)}, precision={self.precision!r}, "
            f"clip_value={self.clip_value}, accum_steps={self.accum_steps}, step={'+'.join(self.step_names)!r})"
        )


@dataclass(eq=False, repr=False)
class UpdaterWithScaler(Updater):
    """An `Updater` that scales the loss, so that small float16 gradients do not underflow."""

    _scales: ClassVar[bool] = True
