"""Finding this rank's tree in a folder, once all ranks have verified the folder together."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..._base.optimizers import State
from ..._base.parts import Load
from ..._base.saved import LeftOut, SavedTensor, layout_of, read_all
from ..._base.tensors import is_dtensor
from ..._base.warnings import warn
from ..._weights.parameters import Parameters
from ..._weights.transfer import Entries
from .newest import open_newest
from .ranks import AllRanks
from .reader import Reader


class Checkpoint(NamedTuple):
    """What one rank is to load."""

    subject: str
    """What an error calls it."""
    load: Load
    entries: Entries
    elsewhere: frozenset[str]
    """The model's keys in a pipeline's other stages, if the checkpoint is of the whole model."""
    random: State | None
    extra: Any


@contextmanager
def opened(root: Path, ranks: AllRanks, parameters: Parameters, damaged: set[Path]) -> Iterator[Checkpoint]:
    """The newest checkpoint that is whole. Its tensors can be read in this block."""
    entries = ranks.run(lambda: Entries(parameters))

    def verified(reader: Reader) -> tuple[Reader, Checkpoint]:
        ranks.run(lambda: reader.data.verify(ranks.position, ranks.count))
        reader.data.all_verified = True
        reader.device, reader.sharded = ranks.device, [x.param for x in parameters.storages if is_dtensor(x.param)]
        elsewhere = frozenset[str]().union(*ranks.gather(list(entries.values)) if ranks.stages > reader.stages else ())
        return reader, ranks.run(lambda: read(reader, elsewhere))

    def read(reader: Reader, elsewhere: frozenset[str]) -> Checkpoint:
        reader.check_classes()
        load = _matched(_read_tree(reader, ranks, entries), parameters, entries)
        random = None if _has_moved(reader, ranks) else reader.section("random", ranks.stage, ranks.rank)
        subject = f"The checkpoint in {reader.data.folder}"
        return Checkpoint(subject, load, entries, elsewhere, random, _read_extra(reader, ranks))

    with ExitStack() as closing:
        reader, checkpoint = open_newest(root, ranks, closing, verified, damaged)
        yield checkpoint
    if _has_moved(reader, ranks) and "extra" in map(_section, reader.differing()):
        warn(
            f"The run was saved on {reader.stages * reader.per_stage} ranks, whose extra differed, and now has "
            f"{ranks.count}. Each rank gets its own, or rank 0's. Check what depends on the number of ranks, such as "
            "a loader's position or a random seed."
        )


def _has_moved(reader: Reader, ranks: AllRanks) -> bool:
    return (reader.stages, reader.per_stage) != (ranks.stages, ranks.per_stage)


def _read_tree(reader: Reader, ranks: AllRanks, entries: Entries) -> State:
    """On other ranks than those that saved, all get rank 0's buffers, and nothing can stand for a rank's weights."""
    if reader.stages not in (1, ranks.stages):
        raise ValueError(f"it is from a pipeline of {reader.stages} stages, and this run has {ranks.stages}")
    stage, live = ranks.stage % reader.stages, entries.values
    model = {key: x for key, x in reader.section("model", stage, 0).items() if isinstance(x, SavedTensor)}
    alike = reader.per_stage == ranks.per_stage and all(
        model[x].layout == layout_of(live[x]) for x in live.keys() & model
    )
    for path in reader.differing():
        is_weight = path[0] == "model" and isinstance(live.get(path[1]), nn.Parameter)
        if not alike and (is_weight or _section(path) in ("optimizers", "masters")):
            raise ValueError(
                f"{'its optimizer state' if path[0] == 'index' else '.'.join(path)} differed between the ranks and was "
                f"saved for each, so it loads only on {reader.per_stage} ranks that are sharded as those were, and "
                f"this run has {ranks.per_stage}"
            )
    return reader.tree(stage, ranks.rank if alike else 0, lambda section: section not in ("extra", "random"))


def _matched(tree: State, parameters: Parameters, entries: Entries) -> Load:
    """A tied weight goes by the first of its names that the saved optimizers know."""
    known, keys = {name for each in tree["optimizers"] for name in each["params"]}, defaultdict(list)
    for key, value in entries.values.items():
        keys[id(value)].append(key)
    names = {
        id(x.param): next((k for k in (x.name, *keys[id(x.param)]) if k in known), x.name) for x in parameters.storages
    }
    names |= {id(x): keys[id(x)][0] for x in parameters.model.parameters() if id(x) not in names and keys[id(x)]}
    saved = {key for key, value in tree["model"].items() if not isinstance(value, LeftOut)}
    in_model = {at: [key for key in (name, *keys[at]) if key in saved] for at, name in names.items()}
    return Load(tree, names, streams=True, model_keys={at: found[0] for at, found in in_model.items() if found})


def _read_extra(reader: Reader, ranks: AllRanks) -> Any:
    """This rank's own, or that of its stage's first rank, or that of the very first."""
    for position in (ranks.position, ranks.stage * reader.per_stage, 0):
        if position < reader.stages * reader.per_stage:
            extra = reader.section("extra", *divmod(position, reader.per_stage))
            if extra is not None:
                return read_all(extra)
    return None


def _section(path: list[str]) -> str:
    return path[path[0] == "index"]
