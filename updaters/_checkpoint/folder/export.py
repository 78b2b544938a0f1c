"""The weights of a checkpoint, without a model or a run."""

import os
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import check_count
from ..._base.optimizers import State
from ..._base.parts import Load
from ..._base.saved import LeftOut, SavedTensor, read_all
from ..._base.tensors import merged
from ..._ranks.ranks import Ranks
from ..._weights.eight_bit.entry import join_weight
from ..._weights.saved import SavedWeight
from ..._weights.transfer import check_export_dtype, export_dtype
from . import files
from .newest import open_newest
from .ranks import AllRanks
from .reader import Reader

_CPU = torch.device("cpu")


def read_weights(folder: str | os.PathLike[str], dtype: torch.dtype | None, average: int | None) -> State:
    check_export_dtype(dtype)
    if average is not None:
        check_count("average", average, least=0)

    def read(reader: Reader) -> State:
        """Stages that use the same names keep their prefixes."""
        stages = [_read_stage(reader.tree(stage, 0, _is_needed), dtype, average) for stage in range(reader.stages)]
        clash = any(count > 1 for count in Counter(key for each in stages for key in each).values())
        return {f"stage{at}.{key}" if clash else key: x for at, each in enumerate(stages) for key, x in each.items()}

    with ExitStack() as closing:
        return open_newest(files.as_path(folder), AllRanks(Ranks([], _CPU), _CPU, "read_weights"), closing, read, set())


def _is_needed(section: str) -> bool:
    return section not in ("extra", "random", "schedulers", "transforms")


def _read_stage(tree: State, dtype: torch.dtype | None, average: int | None) -> State:
    if average is not None and average >= (count := len(tree["averages"])):
        raise IndexError(f"There is no average {average}. The checkpoint has {count}, counted from 0.")
    averaged, trained = {} if average is None else tree["averages"][average]["values"], tree["trained"]
    model = {key: x for key, x in tree["model"].items() if not isinstance(x, LeftOut)}
    now, never_cast = set(trained["now"]), set(trained["never_cast"])
    hidden = tree["parameters"].keys() - trained["names"].values()
    if never_cast and (lost := [x for x in sorted(hidden) if x in averaged or _weight(tree, None, x).digits]):
        raise ValueError(
            f"its model saves {lost[0]} in another form, so only the model can bring the precise values into that. "
            "Load the run, and call export_weights()"
        )
    weights: dict[str, Any] = {}
    for key, saved in model.items():
        name = trained["names"].get(key)
        if (first := tree["ties"].get(key)) in weights:
            weights[key] = weights[first]
        elif not isinstance(saved, SavedTensor) or saved.opaque or key in never_cast:
            weights[key] = read_all(saved)
        else:
            source = averaged[name].read() if name in averaged else _precise(_weight(tree, key, name), dtype)
            cast = export_dtype(source, dtype, trained=key in now)
            weights[key] = source.to(cast, memory_format=torch.contiguous_format).contiguous()
    return weights


def _weight(tree: State, key: str | None, name: Any) -> SavedWeight:
    like = torch.empty(0, dtype=tree["model"][key].dtype if key else None, device=_CPU)
    return SavedWeight(like, Load(tree, {id(like): name}, model_keys={id(like): key} if key else {}))


def _precise(weight: SavedWeight, dtype: torch.dtype | None) -> Tensor:
    """As each storage's `read_merged` gives it."""
    if not weight.digits or (dtype is weight.rounded.dtype and weight.stepped_dtype == str(dtype)):
        return weight.rounded.read()
    if weight.stepped_dtype != str(weight.rounded.dtype):
        return weight.digits["master"].read()
    half, ((key, digits),) = weight.rounded.read(), weight.digits.items()
    return (merged if key == "master" else join_weight)(half, digits.read()).masked_fill_(half == 0, 0)
