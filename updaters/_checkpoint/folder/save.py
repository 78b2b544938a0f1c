"""From a run's parts to what each rank could write."""

from collections.abc import Callable, Collection
from typing import Any

from ..._base.optimizers import State
from ..._base.parts import ByName
from ..._base.saved import map_leaves
from ..._weights.parameters import Parameters
from ..transaction import VERSION
from .items import WriteItems
from .ranks import AllRanks


def write_items(make_tree: Callable[[], State], parameters: Parameters, ranks: AllRanks) -> WriteItems:
    """All that can be wrong with the values is found here, before the folder is touched."""
    mine, header = (
        WriteItems(ranks.per_stage > 1),
        {"version": VERSION, "stages": ranks.stages, "ranks": ranks.per_stage},
    )
    owned = ranks.results(lambda: mine.add_tensors(*_split(make_tree(), parameters)))
    ranks.run(lambda: mine.add_indices(owned[ranks.stage * ranks.per_stage :][: ranks.per_stage], header))
    return mine


def _split(tree: State, parameters: Parameters) -> tuple[State, State]:
    """What all ranks have, and what this rank alone has as its owner."""
    owned = {x.name: not x.is_remote for x in parameters.storages if id(x.param) in parameters.placement.owners}
    common = map_leaves(lambda _, table: {k: v for k, v in table.items() if k not in owned}, tree, ByName)
    return common, _only({name for name, is_mine in owned.items() if is_mine}, tree) if owned else {}


def _only(names: Collection[str], tree: Any) -> Any:
    """The entries of these parameters, and the dicts and lists that lead to them. None where there is no such table."""
    if isinstance(tree, ByName):
        return {name: value for name, value in tree.items() if name in names}
    if isinstance(tree, dict):
        return {key: inner for key, value in tree.items() if (inner := _only(names, value)) is not None} or None
    items = [_only(names, item) for item in tree] if isinstance(tree, list) else [None]
    return items if items and None not in items else None
