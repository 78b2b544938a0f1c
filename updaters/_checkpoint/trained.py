"""Which of the model's tensors a run trains, for `frozen=False` and for a reader that has no model."""

from torch import Tensor, nn

from .._base.checks import some_of
from .._base.optimizers import State
from .._base.parts import Commit, Load
from .._base.saved import LeftOut, layout_of
from .._weights.parameters import Parameters
from .._weights.transfer import Entries


class EverTrained:
    """The parameters that this run has trained at some time, or a run that it has resumed."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self._version = parameters, -1
        self.params: list[Tensor] = []
        self.versions: list[tuple[Tensor, int]] | None = None
        """Those of the model's parameters at the first update since the run was built or loaded."""

    def follow(self, window_is_open: bool) -> None:
        """In an open window, FSDP2 may show gathered copies of the parameters."""
        if self.versions is None and not window_is_open:
            params = [x for x in self._parameters.model.parameters() if not nn.parameter.is_lazy(x)]
            self.versions = [(x, x._version) for x in params if not x.is_inference()]
        if self._version != self._parameters.version:
            self._version = self._parameters.version
            self.add([storage.param for storage in self._parameters.trained])

    def add(self, params: list[Tensor]) -> None:
        self.params = list({id(each): each for each in (*self.params, *params)}.values())


class Trained:
    """By the keys of the model's part."""

    def __init__(self, ever: EverTrained, parameters: Parameters, entries: Entries) -> None:
        self._ever, self._parameters, self._entries = ever, parameters, entries

    def state(self) -> State:
        values, by_id = self._entries.values, self._parameters.by_id
        ever, tensors = self._ids(), {key: x for key, x in values.items() if isinstance(x, Tensor)}
        return {
            "ever": [key for key, x in tensors.items() if id(x) in ever],
            "now": [key for key, x in tensors.items() if id(x) in by_id and x.requires_grad],
            "names": {key: by_id[id(x)].name for key, x in tensors.items() if id(x) in by_id},
            "never_cast": [key for key, x in tensors.items() if not self._entries.is_plain(x)],
        }

    def check(self, saved: State, load: Load) -> Commit:
        values, ever = self._entries.values, set(map(id, self._ever.params))
        left_out = [key for key, value in load.tree["model"].items() if isinstance(value, LeftOut)]
        if moved := [key for key in left_out if id(values.get(key)) in ever]:
            load.mismatches.append(f"frozen=False left out {some_of(moved, 3)}, which this run has trained since")

        def commit() -> None:
            self._ever.add([values[key] for key in saved["ever"] if key in values])
            self._ever.versions = None

        return commit

    def without_frozen(self, tree: State) -> State:
        """An EMA's copies of them are left out too."""
        ever, ema = self._ids(), tree["ema"]
        frozen = [key for key, x in tree["model"].items() if isinstance(x, nn.Parameter) and id(x) not in ever]
        copies = [f"module.{key}" for key in frozen if ema and f"module.{key}" in ema]
        return tree | {"model": _leaving_out(tree["model"], frozen), "ema": ema and _leaving_out(ema, copies)}

    def _ids(self) -> set[int]:
        """One that is frozen now may have got its state from `load_state_dict`, or be moved by the loop itself."""
        parameters = self._parameters
        states = [getattr(each, "state", {}) for each in parameters.optimizers]
        frozen = [storage.param for storage in parameters.storages if not storage.param.requires_grad]
        stepped = [param for param in frozen if any(_has_stepped(each.get(param)) for each in states)]
        written = [param for param, version in self._ever.versions or () if param._version != version]
        trained = [storage.param for storage in parameters.trained]
        return {*map(id, [*self._ever.params, *trained, *stepped, *written]), *parameters.placement.owners}


def _has_stepped(entry: object) -> bool:
    """Adagrad's constructor makes state for frozen parameters too."""
    return isinstance(entry, dict) and bool(entry) and bool(entry.get("step", 1))


def _leaving_out(tensors: State, keys: list[str]) -> State:
    return tensors | {
        key: LeftOut(tensors[key].shape, tensors[key].dtype, layout_of(tensors[key]), False) for key in keys
    }
