"""A folder's sections, matched by name with an updater, and put as its own `state_dict()` would have them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.checks import some_of
from ..._base.optimizers import State, optimizer_params
from ..._base.tensors import HALF
from ..._weights.batchnorm import STATISTICS
from ..._weights.eight_bit_state import DIGITS, has_more_digits
from ..._weights.model import plain_names
from ..._weights.storage import Storage
from ..._weights.transfer import Entries
from ..damage import count_states
from ..parts import Parts
from .index import VERSION, is_marker, layout
from .names import by_position, follow_groups, match_groups, name_parameters
from .reader import Reader
from .stand_ins import StandIns
from .team import Team


class SavedRun:
    """Building it changes nothing. `other_keys` are those of other stages, if the folder has no stages."""

    def __init__(self, parts: Parts, team: Team, reader: Reader, entries: Entries, other_keys: set[str]) -> None:
        if reader.stages not in (1, team.stages):
            raise ValueError(f"it is from a pipeline of {reader.stages} stages, and this run has {team.stages}")
        self._parts, self._entries, self._reader = parts, entries, reader
        self.source = StandIns(reader, [storage.param for storage in parts.parameters.storages], team.device)
        self._read_extra(team)
        self._select_rank(team)
        self._model, self._masters, self._named = map(reader.index, ("model", "masters", "optimizers"))
        if len(self._named) != len(optimizers := parts.parameters.optimizers):
            raise ValueError(f"it has {len(self._named)} optimizer(s), and the updater has {len(optimizers)}")
        self._names = name_parameters(parts.parameters, entries, {x for each in self._named for x in each["params"]})
        self._digits = {name: {"master": marker} for name, marker in self._masters.items()}
        for named in self._named:
            self._digits |= {name: x for name, x in named["state"].items() if _has_digits(x)}
        run = self._now(reader.index("run"))
        self.mismatches = list(self._find_mismatches(other_keys, run.pop("ties", {})))
        self._weights = {key: self._weight(key, x) for key, x in entries.values.items() if key in self._model}
        self.optimizers = [self._optimizer(*pair) for pair in zip(self._named, optimizers, strict=True)]
        self.scaler, self.own = run.pop("grad_scaler"), self._own(run)

    def try_model(self, undo: ExitStack) -> None:
        self.source.try_module(self._parts.parameters.model, self._model_state(), undo)

    def load_model(self) -> None:
        for key in self._weights.keys() - self._entries.wrapped_keys:
            self._entries.values[key].copy_(self.source.read(self._weights[key]))
        self.source.load_module(self._parts.parameters.model, self._model_state())

    def _model_state(self) -> State:
        return {wrapped: self._weights[x] for x, wrapped in self._entries.wrapped_keys.items() if x in self._weights}

    def _find_mismatches(self, other_keys: set[str], ties: dict[str, str]) -> Iterator[str]:
        live, live_ties = self._entries.values, self._entries.ties()
        if missing := [key for key in live if key not in self._model]:
            yield f"its model lacks {some_of(missing, 3)}"
        if unknown := [key for key in self._model if key not in live and key not in other_keys]:
            yield f"its model has the unknown {some_of(unknown, 3)}"
        then, now = dict[str, str](), dict[str, str]()
        for key in [key for key in live if key in self._model]:
            firsts = then.setdefault(ties.get(key, key), key), now.setdefault(live_ties.get(key, key), key)
            if firsts[0] != firsts[1]:
                yield f"{key} is tied to {firsts[firsts[0] == key]} in only one of the two models"
        with_state = {name for named in self._named for name in named["state"]}
        for at, (named, optimizer) in enumerate(zip(self._named, self._parts.parameters.optimizers, strict=True)):
            names = [self._names[id(tensor)] for tensor in optimizer_params([optimizer])]
            if moved := [name for name in names if name in with_state and name not in named["state"]]:
                yield f"it has the state of {some_of(moved, 3)} under another optimizer than number {at}"

    def _read_extra(self, team: Team) -> None:
        reader, self.extra = self._reader, None
        for position in (team.position, team.stage * reader.ranks, 0):
            if self.extra is None and position < reader.stages * reader.ranks:
                reader.select(*divmod(position, reader.ranks))
                self.extra = self._now(reader.index("extra"))
        self.extras_differ = any(_section(path) == "extra" for path in reader.differing())

    def _select_rank(self, team: Team) -> None:
        """On other ranks than those that saved, all get rank 0's buffers, and nothing stands for a rank's weights."""
        reader, live, stage = self._reader, self._entries.values, team.stage % self._reader.stages
        reader.select(stage, 0)
        layouts = (
            (x["layout"], layout(live[key])) for key, x in reader.index("model").items() if is_marker(x) and key in live
        )
        if reader.ranks == team.ranks and all(then == now for then, now in layouts):
            reader.select(stage, team.rank)
            return
        for path in reader.differing():
            is_weight = path[0] == "model" and isinstance(live.get(path[1]), nn.Parameter)
            if is_weight or _section(path) in ("optimizers", "masters"):
                what = "its optimizer state" if path[0] == "index" else ".".join(path)
                raise ValueError(
                    f"{what} differed between the ranks and was saved for each, so it loads only on {reader.ranks} "
                    f"ranks that are sharded as those were, and this run has {team.ranks}"
                )

    def _now(self, markers: Any) -> Any:
        return self.source.read(self.source.tree(markers))

    def _weight(self, key: str, target: object) -> Any:
        """What the model gets under one key of its `state_dict()`."""
        if not isinstance(target, Tensor) or key.endswith("_extra_state"):
            return self._now(self._model[key])
        if target.is_meta or nn.parameter.is_lazy(target):
            raise ValueError(f"the model's {key} has no memory yet; call to_empty(), or make a lazy layer's first pass")
        name = self._names[id(target)] if self._names[id(target)] in self._model else key
        marker = self._model[name]
        if (shape := tuple(marker["shape"]) if is_marker(marker) else None) != target.shape:
            if shape is not None and not isinstance(target, nn.Parameter):  # Some modules resize their buffers.
                return self._now(marker)
            raise ValueError(f"{key} has shape {tuple(target.shape)}, and was saved with {shape}")
        if marker["dtype"] != target.dtype and name in self._digits:
            return self.source.weight(marker, self._digits[name], target, target.dtype)
        return self.source.tensor(marker, target, checked=False)

    def _was_cast(self, storage: Storage) -> bool:
        marker = self._model.get(self._names[id(storage.param)])
        return marker is not None and marker["dtype"] != storage.param.dtype

    def _master(self, storage: Storage) -> Tensor | None:
        name, param = self._names[id(storage.param)], storage.param
        if param.dtype not in HALF:
            return None
        if name in self._digits and not self._was_cast(storage):
            return self.source.tensor(self._masters[name], param) if name in self._masters else None
        has_master = storage.optimizer_param is not param  # It must not keep digits from before the load.
        keeps_digits = name in self._digits or has_master or (param.requires_grad and self._was_cast(storage))
        if name in self._model and keeps_digits and not self._model[name]["pickled"]:
            return self.source.weight(self._model[name], self._digits.get(name, {}), param, torch.float32)
        return None

    def _optimizer(self, named: State, optimizer: torch.optim.Optimizer) -> State:
        def entry_of(tensor: Tensor) -> State:
            storage, name = self._parts.parameters.by_id[id(tensor)], self._names[id(tensor)]
            if (markers := named["state"].get(name)) is None:
                live = getattr(optimizer, "state", {}).get(tensor) or {}  # Some optimizers' constructors fill it.
                return live if live.get("step", self._parts.post_step.num_updates) == 0 else {}
            if _has_digits(markers) and self._was_cast(storage):
                markers = {key: value for key, value in markers.items() if key not in DIGITS}
            return self.source.entry(markers, tensor, was_sharded=bool(self._model.get(name, {}).get("layout")))

        rest = {"groups": self._now(named["groups"]), "other": self.source.tree(named["other"])}
        return by_position(named | rest, optimizer, self._names, entry_of)

    def _own(self, run: State) -> State:
        storages = self._parts.parameters.storages
        names = [self._names[id(storage.param)] for storage in storages]
        saved = [self._masters.get(name) or self._model.get(name) or {} for name in names]

        def by_index(markers: Mapping[str, State], checked: bool = True) -> dict[str, Tensor]:
            stand_in = partial(self.source.tensor, checked=checked)
            return {str(at): stand_in(markers[x], storages[at].param) for at, x in enumerate(names) if x in markers}

        averages = zip(run["averages"], map(by_index, self._reader.index("averages")), strict=True)
        # BatchNorm's last finite statistics go by position. Without them, the model's own take their place.
        then, now = ([key for key in each if key.endswith(STATISTICS)] for each in (self._model, self._entries.values))
        return run | {
            "running_stats": run["running_stats"] if then == now else [],
            "version": VERSION,
            "parameters": [[str(x.get("dtype")), each.param.shape] for x, each in zip(saved, storages, strict=True)],
            "state_counts": list(map(count_states, self.optimizers)),
            "placeholders": [[] for _ in self.optimizers],
            "masters": {str(at): master for at, x in enumerate(storages) if (master := self._master(x)) is not None},
            "averages": [{"setting": each, "started": list(values), "values": values} for each, values in averages],
            "window": run["window"] and run["window"] | {"gradients": by_index(self._reader.index("gradients"), False)},
            "schedulers": self._schedulers(run["schedulers"]),
            "ema": self._ema(),
        }

    def _schedulers(self, saved: list[State]) -> list[State]:
        for entry, scheduler in zip(saved, self._parts.helpers["schedulers"], strict=False):
            for named, optimizer in zip(self._named, self._parts.parameters.optimizers, strict=True):
                if getattr(scheduler, "optimizer", None) is optimizer and named["groups"]:
                    matches = match_groups(named, optimizer, self._names)
                    entry["state"] = follow_groups(entry["state"], scheduler.state_dict(), matches)
        return saved

    def _ema(self) -> State | None:
        saved, ema = self._reader.index("ema"), self._parts.ema
        if saved is None or ema is None:
            return saved
        live, state = ema.state_dict(keep_vars=True), {}
        keys = dict(zip(plain_names(ema, live), live, strict=True))
        for key, marker in saved.items():
            like = live.get(wrapped := keys.get(key, key))
            if isinstance(like, Tensor) and is_marker(marker) and marker["shape"] == list(like.shape):
                state[wrapped] = self.source.tensor(marker, like, checked=isinstance(like, nn.Parameter))
            else:
                state[wrapped] = self.source.tree(marker)
        return state


def _has_digits(entry: object) -> bool:
    return isinstance(entry, dict) and has_more_digits(entry)


def _section(path: tuple[str, ...]) -> str:
    return path[path[0] == "index"]
