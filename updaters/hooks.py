"""The hooks that pickled models name. This module never moves."""

import sys
from types import ModuleType

from ._ranks.ddp import note_forward

note_forward.__module__ = __name__


def merge_load(*_: object) -> None:
    """Versions 0.1 to 0.3 left this on a model with master weights. It has nothing left to do."""


share_versions = merge_load

# Where the pickles of versions 0.1 and 0.2 look for them. Those of 0.2 find `note_forward` where it is defined.
_RELEASED: dict[str, dict[str, object]] = {
    "updaters.ddp": {"_note_forward": note_forward},
    "updaters.loads": {"_merge": merge_load, "_share_versions": share_versions},
    "updaters._weights.loads": {"merge_load": merge_load, "share_versions": share_versions},
}
for _name, _hooks in _RELEASED.items():
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_hooks)
