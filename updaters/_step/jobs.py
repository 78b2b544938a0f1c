"""From an optimizer's groups and state to the jobs that the kernels read."""

from itertools import chain, pairwise
from operator import attrgetter

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from .._base.optimizers import State, moment_keys, rate_of
from .._base.tensors import HALF, PLAIN, copy_like, local
from .._kernels.job import DTYPES, TENSOR_FIELDS, Job, Settings, is_dense
from .._weights.eight_bit import has_blocks, to_eight_bit
from .._weights.slot import Slot
from .._weights.weights import Weights
from .counters import place_counter

_TENSORS = attrgetter(*TENSOR_FIELDS)
_WEIGHT = attrgetter("weight")


class Jobs:
    """A job for each of an optimizer's slots that has a gradient."""

    def __init__(self, optimizer: Optimizer, weights: Weights, device: torch.device) -> None:
        self._optimizer, self._by_id, self._device = optimizer, weights.by_id, device
        self._eight_bit = optimizer in weights.eight_bit
        self.unfit: tuple[Slot, str] | None = None
        """A slot that the kernels cannot take, and why."""
        memo = weights.memos[weights.optimizers.index(optimizer), "jobs"]
        self._make(checked=False)
        if self.unfit or not memo.matches(*self._layout()):
            self._make(checked=True)
            self.unfit = self.unfit or self._overlap()
            if not self.unfit:
                memo.remember(*self._layout())

    def _make(self, checked: bool) -> None:
        self.by_slot: dict[Slot, Job] = {}
        self.new_state: dict[Slot, State] = {}
        """To be stored once the update is real."""
        self.unfit, by_id = None, self._by_id
        make = self._eight_bit_job if self._eight_bit else self._full_job
        for group in self._optimizer.param_groups:
            settings, moments = _settings_of(self._optimizer, group), moment_keys(self._optimizer, group)
            for slot in map(by_id.__getitem__, map(id, group["params"])):
                if (grad := slot.grad) is None:
                    continue
                job = make(slot, grad, settings, moments, checked)
                if job is None:
                    self.unfit = slot, "has a gradient or state that is sparse, or of another dtype, device or layout"
                    return
                self.by_slot[slot] = job

    def _layout(self) -> tuple[list[Tensor | None], list[int]]:
        """All that the checks depend on. The weights' addresses tell whether they overlap."""
        jobs = self.by_slot.values()
        weights = list(map(_WEIGHT, jobs))
        addresses = list(map(Tensor.data_ptr, weights)) if set(map(type, weights)) <= PLAIN else []
        return list(chain.from_iterable(map(_TENSORS, jobs))), addresses

    def _overlap(self) -> tuple[Slot, str] | None:
        """Threads would race for weights that were tied through `.data`."""
        spans = [(job.weight.data_ptr(), job.weight.nbytes, slot) for slot, job in self.by_slot.items()]
        for (start, size, slot), (following, *_) in pairwise(sorted(filter(lambda x: x[1], spans), key=lambda x: x[0])):
            if start + size > following:
                return slot, "shares its memory with another parameter"
        return None

    def _full_job(
        self, slot: Slot, grad: Tensor, settings: Settings, moments: tuple[str, ...], checked: bool
    ) -> Job | None:
        """On torch's own state."""
        held, job = slot.held, Job(settings, slot.weight, grad)
        state = self._optimizer.state.get(held) or {}
        if moments and state.get(moments[0]) is None:
            if not checked or why_unfit(slot, eight_bit=False):
                return None
            counter = {"step": torch.zeros((), dtype=torch.float32, device=held.device)} if settings.adam else {}
            state = self.new_state[slot] = {**state, **counter, **{key: torch.zeros_like(held) for key in moments}}
            job.first_step = True
        if held is not slot.weight:
            job.master = held
        if settings.adam:
            if checked:
                place_counter(self._optimizer, state, held.device)
            job.step, job.exp_avg, job.exp_avg_sq = state["step"], state["exp_avg"], state["exp_avg_sq"]
            if len(moments) == 3:
                job.max_exp_avg_sq = state["max_exp_avg_sq"]
        elif moments:
            job.exp_avg = state["momentum_buffer"]
        if type(job.weight) not in PLAIN:
            _localise(job)
        return job if not checked or (held.device.type == self._device.type and job.fits()) else None

    def _eight_bit_job(
        self, slot: Slot, grad: Tensor, settings: Settings, moments: tuple[str, ...], checked: bool
    ) -> Job | None:
        """No other step can read this state, so here the tensors are made to fit."""
        weight, state = slot.weight, self._optimizer.state.get(slot.weight) or {}
        job = _on_eight_bit_state(settings, weight, grad, state, moments)
        if job.step is not None and (job.exp_avg is not None or not moments) and (not checked or job.fits()):
            return job
        if not checked:
            return None
        first = bool(moments) and state.get(moments[0]) is None and f"{moments[0]}_8bit" not in state
        new = to_eight_bit(state, weight, moments)
        if first or not state:
            self.new_state[slot] = new
        else:
            self._optimizer.state[weight] = new  # At once, so that no second copy of all the state builds up.
        job = _on_eight_bit_state(settings, weight, grad, new, moments)
        job.first_step = first
        if not job.fits():
            job.grad = copy_like(job.grad.to_dense(), job.weight, grad.dtype if grad.dtype in DTYPES else torch.float32)
        return job if job.fits() else None


def why_unfit(slot: Slot, eight_bit: bool) -> str | None:
    """What keeps this weight from the kernels, whatever its gradient and state are like."""
    weight = slot.weight
    if weight.dtype not in DTYPES:
        return f"is {weight.dtype}"
    if weight.dtype in HALF and slot.held is weight and not eight_bit:
        return "is in half precision and has no master"
    return None if is_dense(local(weight)) else "is not a plain tensor that is dense in memory"


def _settings_of(optimizer: Optimizer, group: State) -> Settings:
    rate, decay = rate_of(group), float(group["weight_decay"])
    if type(optimizer) is SGD:
        settings = Settings(False, rate, group["momentum"], dampening=group["dampening"], nesterov=group["nesterov"])
    else:
        beta1, beta2 = map(float, group["betas"])
        settings = Settings(True, rate, beta1, beta2, group["eps"], decoupled=group["decoupled_weight_decay"])
    settings.weight_decay, settings.maximize = decay, group["maximize"]
    return settings


def _on_eight_bit_state(
    settings: Settings, weight: Tensor, grad: Tensor, state: State, moments: tuple[str, ...]
) -> Job:
    job = Job(settings, weight, grad, state.get("step"))
    if moments and has_blocks(weight):
        job.exp_avg, job.exp_avg_scale = state.get(f"{moments[0]}_8bit"), state.get(f"{moments[0]}_scale")
        job.exp_avg_sq, job.exp_avg_sq_scale = state.get("exp_avg_sq_8bit"), state.get("exp_avg_sq_scale")
    elif moments:
        job.exp_avg, job.exp_avg_sq = state.get(moments[0]), state.get("exp_avg_sq")
    job.master, job.extra_bits, job.weight_leads = state.get("master"), state.get("extra_bits"), True
    if type(weight) not in PLAIN:
        _localise(job)
    return job


def _localise(job: Job) -> None:
    """The kernels work on this rank's part of each DTensor."""
    for name in TENSOR_FIELDS:
        setattr(job, name, local(getattr(job, name)))
