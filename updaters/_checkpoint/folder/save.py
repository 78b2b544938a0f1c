"""Saving the tree as a folder."""

from collections.abc import Collection, Mapping
from typing import Any

from ..._base.checks import brief
from ..._base.optimizers import State
from ..._base.parts import ByName, Part
from ..._base.saved import map_leaves
from ..._gradients.accumulator import Accumulator
from ..._weights.transfer import Entries
from ..weights import with_model
from .ranks import AllRanks
from .writer import write


def save_folder(
    parts: Mapping[str, Part],
    accumulator: Accumulator,
    ranks: AllRanks,
    folder: object,
    extra: Mapping[str, Any] | None,
) -> None:
    parameters = accumulator.parameters

    def trees() -> tuple[State, State]:
        """What all ranks have, and what this rank alone has as its owner."""
        if not isinstance(extra, Mapping | None):
            raise TypeError(f"extra={brief(extra)} is not a dict. Pass one, as in extra={{'epoch': epoch}}.")
        accumulator.check_intact()
        if accumulator.window.count and ranks.per_stage * ranks.stages > 1:
            raise RuntimeError("An open window differs between ranks, so it cannot be saved. Call flush() first.")
        tree = {key: part.state() for key, part in with_model(parts, parameters, Entries(parameters)).items()}
        owned = {x.name: not x.is_remote for x in parameters.storages if id(x.param) in parameters.placement.owners}
        common = map_leaves(lambda _, table: {k: v for k, v in table.items() if k not in owned}, tree, ByName)
        mine = _only({name for name, is_mine in owned.items() if is_mine}, tree) if owned else {}
        return common | ({} if extra is None else {"extra": dict(extra)}), mine

    write(folder, ranks, trees)


def _only(names: Collection[str], tree: Any) -> Any:
    """The entries of these parameters, and the dicts and lists that lead to them. None where there is no such table."""
    if isinstance(tree, ByName):
        return {name: value for name, value in tree.items() if name in names}
    if isinstance(tree, dict):
        return {key: inner for key, value in tree.items() if (inner := _only(names, value)) is not None} or None
    items = [_only(names, item) for item in tree] if isinstance(tree, list) else [None]
    return items if items and None not in items else None
