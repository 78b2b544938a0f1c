"""Noticing writes to a half parameter that torch does not record, and that its master therefore overwrites."""

import torch
from torch import Tensor, nn

from .._base.warnings import Warner
from .masters import MasterStorage
from .parameters import Parameters


class DataWriteCheck:
    """Compares the parameters' norms across the time between two updates. It costs two passes, so it is seldom done."""

    def __init__(self, parameters: Parameters, warner: Warner) -> None:
        self._parameters, self._warner, self._updates = parameters, warner, 0
        self._before: tuple[dict[MasterStorage, tuple[int, int]], Tensor] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_before": None}

    def remember(self) -> None:
        """Call this when the updater is built, and after each update."""
        due, self._updates, self._before = self._updates % 100 == 0 or self._updates == 10, self._updates + 1, None
        if not due:
            return
        plain = [x for x in self._parameters.masters if type(x.param) is nn.Parameter and x.param.device.type != "xla"]
        if alike := [x for x in plain if (x.param.device, x.dtype) == (plain[0].param.device, plain[0].dtype)]:
            self._before = {each: (each.param_version, each.memory.cdata) for each in alike}, _norms(alike)

    def compare(self) -> tuple[list[MasterStorage | None], Tensor] | None:
        """The arguments for `warn`, if a check is due. The writes that torch did record must have been merged."""
        if self._before is None:
            return None
        (stamps, norms), self._before = self._before, None
        unrecorded = [x if stamp == (x.param_version, x.memory.cdata) else None for x, stamp in stamps.items()]
        return unrecorded, (_norms(list(stamps)).to(norms.device) - norms).abs() > 0

    def warn(self, storages: list[MasterStorage | None], changed: Tensor) -> None:
        for storage, flag in zip(storages, changed.tolist(), strict=True):
            if storage and flag:
                self._warner.once(
                    "data write",
                    f"{self._parameters.name_of(storage.param)} was changed in place through .data. Its float32 master "
                    "cannot see that, and overwrites it. Write to the parameter itself, under torch.no_grad().",
                )


@torch.no_grad()
def _norms(storages: list[MasterStorage]) -> Tensor:
    return torch.stack(torch._foreach_norm([storage.param for storage in storages], 1, dtype=torch.float32))
