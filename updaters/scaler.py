"""The loss scale, and the rule that moves it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._base.checks import builtin, check_count, check_flag, check_number
from ._base.outcome import Later, Outcome
from ._base.scalars import Scalar, as_tensor, at_least, at_most, finite, negate, read, to_float32, where, wide_dtype

_SAVED = ("growth_factor", "backoff_factor", "growth_interval", "min_scale", "max_scale", "hysteresis")


@dataclass(eq=False)
class LossScaler:
    """A loss scale that moves as `torch.amp.GradScaler`'s does, between bounds, and never stalls a device."""

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    """The scale grows after this many finite updates in a row."""
    min_scale: float = 2.0**-14
    max_scale: float = 2.0**24
    hysteresis: int = 1
    """The scale backs off from this many overflows in a row."""
    dynamic: bool = True
    """A static scale never moves, and has no bounds."""
    backoff_on_bad_loss: bool = False
    """Whether a loss that is not finite lowers the scale too, as in `GradScaler`. This is not saved."""

    state_dict_key: ClassVar[str] = "amp_scaler"
    """Where timm's `CheckpointSaver` and `resume_checkpoint` keep a scaler."""

    def __post_init__(self) -> None:
        float32 = torch.finfo(torch.float32)
        for name in ("init_scale", "min_scale", "max_scale"):
            check_number(name, getattr(self, name), float32.tiny, float32.max)
        check_number("growth_factor", self.growth_factor, above=1)
        check_number("backoff_factor", self.backoff_factor, below=1)
        check_count("growth_interval", self.growth_interval)
        check_count("hysteresis", self.hysteresis)
        check_flag("dynamic", self.dynamic)
        check_flag("backoff_on_bad_loss", self.backoff_on_bad_loss)
        if self.dynamic and not self.min_scale <= self.init_scale <= self.max_scale:
            raise ValueError(
                f"init_scale={self.init_scale} is not between min_scale={self.min_scale} and "
                f"max_scale={self.max_scale}. Change it, or widen the bounds."
            )
        self._scale: Scalar = 1.0
        self._clean: Scalar = 0
        self._overflows: Scalar = 0
        self._device: torch.device | None = None
        self._awaited: Later[Outcome] | None = None
        self._set(self.init_scale, 0, 0)

    def get_scale(self) -> float:
        """The current scale. This waits for the device; `StepResult.loss_scale` does not."""
        return read(self.current())

    def state_dict(self) -> dict[str, Any]:
        """Python numbers only. It also loads into `torch.amp.GradScaler`."""
        return {
            "scale": self.get_scale(),
            "_growth_tracker": read(self._clean),
            "overflows": read(self._overflows),
            **{name: builtin(getattr(self, name)) for name in _SAVED},
            "dynamic": self.dynamic,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state of this class or of `GradScaler`, whose scale is brought within the bounds.

        A dynamic scaler stays dynamic, and a static one keeps its scale.
        """
        try:
            settings = {name: state[name] for name in _SAVED if name in state}
            scale, clean, overflows = state["scale"], state["_growth_tracker"], state.get("overflows", 0)
            check_number("scale", scale, above=-1)  # GradScaler has no floor, and can halve down to 0.
            check_count("_growth_tracker", clean, least=0)
            check_count("overflows", overflows, least=0)
            merged = {**vars(self), **settings}
            scale = min(max(scale, merged["min_scale"]), merged["max_scale"]) if self.dynamic else self.init_scale
            replace(self, init_scale=scale, **settings)  # Checks the settings, and changes nothing.
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"This is not a scaler's state ({error!r}). Pass the state_dict() of a LossScaler or a GradScaler."
            ) from error
        vars(self).update(settings)
        self._set(scale, clean, overflows)

    # The updater calls the rest. Tensors are replaced, never written to, so whoever holds one keeps its value.

    def current(self) -> Scalar:
        if self._awaited is not None:
            outcome, self._awaited = self._awaited.get(), None
            self.follow(outcome)
        return self._scale

    def keep_on(self, device: torch.device) -> None:
        """Keep the state in tensors, so that the scale can follow an outcome that the host has not seen."""
        self._device = device
        self._set(self.get_scale(), read(self._clean), read(self._overflows))

    def follow_later(self, outcome: Later[Outcome]) -> None:
        """Follow this outcome when the scale is next needed."""
        self._awaited = outcome

    def follow(self, outcome: Outcome) -> None:
        """An update that was skipped for another reason than an overflow changes nothing."""
        if not self.dynamic:
            return
        skipped, overflowed = outcome.skipped, outcome.nonfinite
        if not self.backoff_on_bad_loss:
            overflowed = overflowed & finite(outcome.loss)
        stepped = negate(skipped)
        self._overflows = (self._overflows + overflowed) * skipped
        clean = where(overflowed, 0, self._clean + stepped)
        grow = stepped & (clean >= self.growth_interval)
        back_off = overflowed & (self._overflows >= self.hysteresis)
        raised = to_float32(at_most(self._times(self.growth_factor), self.max_scale))
        self._scale = where(back_off, self._lowered(), where(grow, raised, self._scale))
        self._clean = where(grow, 0, clean)

    def back_off(self) -> bool:
        """Lower the scale now, for another try, and say whether it could go lower. This waits."""
        before = self.get_scale()
        if self.dynamic:
            self._scale, self._clean = self._lowered(), self._clean * 0
        return self.get_scale() < before

    def _set(self, scale: float, clean: float, overflows: float) -> None:
        def held(value: Scalar, dtype: torch.dtype) -> Scalar:
            return value if self._device is None else as_tensor(value, self._device, dtype)

        self._awaited = None
        self._scale = held(to_float32(scale), torch.float32)
        self._clean, self._overflows = held(clean, torch.int32), held(overflows, torch.int32)

    def _times(self, factor: float) -> Scalar:
        # GradScaler multiplies in float64 and rounds once.
        scale = self._scale.to(wide_dtype(self._scale.device)) if isinstance(self._scale, Tensor) else self._scale
        return scale * factor

    def _lowered(self) -> Scalar:
        return to_float32(at_least(self._times(self.backoff_factor), self.min_scale))
