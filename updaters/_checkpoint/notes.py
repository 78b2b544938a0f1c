"""What saving and loading need to remember of a run between their calls."""

import threading
from pathlib import Path

from .._post_step.schedulers import Schedulers
from .._weights.parameters import Parameters
from .folder.background import Background
from .options import Built
from .trained import EverTrained


class CheckpointNotes:
    def __init__(self, parameters: Parameters, schedulers: Schedulers) -> None:
        self.built, self.ever_trained = Built(parameters.optimizers, schedulers), EverTrained(parameters)
        self.background = Background()
        self.damaged: set[Path] = set()
        """The checkpoints that a load has had to pass over."""
        self.saved_to_stop = False
        """Whether a save has answered the request to stop."""
        self.thread = threading.get_ident()
        """The one that trains."""
