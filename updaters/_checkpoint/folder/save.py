"""What a folder holds. docs/checkpoints.md lists the sections."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..._base.checks import brief
from ..._base.optimizers import State
from ..._weights.model import plain_names
from ..._weights.transfer import Entries
from ...averages import describe
from ..parts import Parts
from ..save import save_counts, save_helpers
from .names import by_name, name_parameters
from .team import Team
from .writer import write


def save_folder(parts: Parts, team: Team, folder: object, extra: Mapping[str, Any] | None) -> None:
    def sections() -> tuple[State, State]:
        if not isinstance(extra, Mapping | None):
            raise TypeError(f"extra={brief(extra)} is not a dict. Pass one, as in extra={{'epoch': epoch}}.")
        parts.accumulator.check_intact()
        if parts.accumulator.window.count and team.ranks * team.stages > 1:
            raise RuntimeError("An open window differs between ranks, so it cannot be saved. Call flush() first.")
        common, owned = _sections(parts)
        return common | ({} if extra is None else {"extra": dict(extra)}), owned

    write(folder, team, sections)


def _sections(parts: Parts) -> tuple[State, State]:
    """What all ranks have, and what this rank alone has as its owner."""
    parameters, window, averages = parts.parameters, parts.accumulator.window, parts.averages
    entries = Entries(parameters)
    names = name_parameters(parameters, entries)
    storages = {names[id(storage.param)]: storage for storage in parameters.storages}
    started = [averages.started(at, parts.post_step.num_updates) for at in range(len(averages.settings))]
    common = {
        "model": entries.values,
        "masters": {name: master for name, x in storages.items() if (master := x.save()) is not None},
        "optimizers": [by_name(optimizer, names) for optimizer in parameters.optimizers],
        "averages": [{name: values[x] for name, x in storages.items() if x in values} for values in started],
        "gradients": {name: x.grad for name, x in storages.items() if window.count and x.grad is not None},
        "ema": None if parts.ema is None else _unwrapped_state(parts.ema),
        "run": {
            **save_counts(parts),
            **save_helpers(parts),
            "ties": entries.ties(),
            "running_stats": parts.stats.state_dict(),
            "averages": list(map(describe, averages.settings)),
            "window": window.state_dict() if window.count else None,
            "grad_scaler": None if parts.scaler is None else parts.scaler.state_dict(),
        },
    }
    owners = parameters.owners
    owned = {name for name, storage in storages.items() if owners and owners.of(storage.param) is not None}
    return common, _take_out(common, owned) if owners else {}


def _take_out(sections: State, names: set[str]) -> State:
    """Move all that is kept under these parameters' names to sections of the same shape."""

    def take(table: State) -> State:
        return {name: table.pop(name) for name in list(table) if name in names}

    return {
        "masters": take(sections["masters"]),
        "optimizers": [{"state": take(each["state"])} for each in sections["optimizers"]],
        "averages": list(map(take, sections["averages"])),
    }


def _unwrapped_state(module: nn.Module) -> State:
    state = module.state_dict()
    return dict(zip(plain_names(module, state), state.values(), strict=True))
