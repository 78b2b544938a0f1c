"""The name under which pickled DDP models look for their hook."""

from ._ranks.ddp import note_forward as _note_forward

__all__ = ["_note_forward"]
