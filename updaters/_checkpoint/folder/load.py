"""Loading a folder: finding this rank's tree in it, and having all ranks take or refuse that together."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from ..._base.checks import check_flag
from ..._base.optimizers import State
from ..._base.parts import Load, Part
from ..._base.saved import SavedTensor, layout_of, read_all
from ..._base.tensors import is_dtensor
from ..._base.warnings import warn
from ..._weights.parameters import Parameters
from ..._weights.transfer import Entries
from .. import older
from ..transaction import VERSION, load_parts, refusing
from ..weights import with_model
from .files import as_path, read_metadata
from .ranks import AllRanks
from .reader import Reader


def load_folder(
    parts: Mapping[str, Part],
    parameters: Parameters,
    ranks: AllRanks,
    folder: object,
    strict: bool,
    halfway: Callable[[bool], None],
) -> dict[str, Any] | None:
    """Returns the `extra`."""
    ranks.run(lambda: check_flag("strict", strict))
    path = ranks.run(lambda: as_path(folder))
    subject, entries = f"The checkpoint in {path}", Entries(parameters)
    with ExitStack() as closing:
        reader = _open(path, ranks, closing)
        reader.device, reader.sharded = ranks.device, [x.param for x in parameters.storages if is_dtensor(x.param)]
        elsewhere = set().union(*ranks.gather(list(entries.values))) if ranks.stages > reader.stages else set()

        def read() -> tuple[Load, Any]:
            with refusing(subject):
                return _matched(_read_tree(reader, ranks, entries), parameters, entries), _read_extra(reader, ranks)

        load, extra = ranks.run(read)
        load_parts(with_model(parts, parameters, entries, elsewhere), load, strict, subject, halfway, ranks.run)
    then, now = reader.stages * reader.per_stage, ranks.stages * ranks.per_stage
    moved = (reader.stages, reader.per_stage) != (ranks.stages, ranks.per_stage)
    if moved and "extra" in map(_section, reader.differing()):
        warn(
            f"The run was saved on {then} ranks, whose extra differed, and now has {now}. Each rank gets its own, or "
            "rank 0's. Check what depends on the number of ranks, such as a loader's position or a random seed."
        )
    return extra


def _open(folder: Path, ranks: AllRanks, closing: ExitStack) -> Reader:
    def open_mine() -> Reader | None:
        try:
            metadata = read_metadata(folder)
            return None if metadata is None else Reader(folder, metadata, closing)
        except (ValueError, FileNotFoundError) as error:  # The second would say that there is no checkpoint.
            raise ValueError(f"The checkpoint in {folder} cannot be loaded: {error}.") from error

    reader = ranks.run(open_mine)
    if len(set(ranks.gather(reader and reader.token))) > 1:
        raise ValueError(f"The ranks do not see the same checkpoint in {folder}. Pass a folder that all of them share.")
    if reader is None:
        raise FileNotFoundError(f"No save was ever completed in {folder}. Pass the folder that updater.save() got.")
    return reader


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
    tree = {
        key: reader.section(key, stage, ranks.rank if alike else 0) for key in reader.sections(stage) if key != "extra"
    }
    return tree if reader.version == VERSION else older.read_folder(tree)


def _matched(tree: State, parameters: Parameters, entries: Entries) -> Load:
    """A tied weight goes by the first of its names that the saved optimizers know."""
    known, keys = {name for each in tree["optimizers"] for name in each["params"]}, defaultdict(list)
    for key, value in entries.values.items():
        keys[id(value)].append(key)
    names = {
        id(x.param): next((k for k in (x.name, *keys[id(x.param)]) if k in known), x.name) for x in parameters.storages
    }
    names |= {id(x): keys[id(x)][0] for x in parameters.model.parameters() if id(x) not in names and keys[id(x)]}
    in_model = {at: [key for key in (name, *keys[at]) if key in tree["model"]] for at, name in names.items()}
    return Load(tree, names, streams=True, model_keys={at: found[0] for at, found in in_model.items() if found})


def _read_extra(reader: Reader, ranks: AllRanks) -> Any:
    """This rank's own, or that of its stage's first rank, or that of the very first."""
    for position in (ranks.position, ranks.stage * reader.per_stage, 0):
        if position < reader.stages * reader.per_stage:
            extra = reader.section("extra", *divmod(position, reader.per_stage))
            if extra is not None:
                return read_all(extra)
    return None


def _section(path: tuple[str, ...]) -> str:
    return path[path[0] == "index"]
