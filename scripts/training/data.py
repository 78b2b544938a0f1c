"""The digits or an image folder, shared out among the ranks."""

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import timm.data
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from .errors import UserError, blame
from .images import read_image, reason_to_leave_out

DIGITS_SIZE = 32
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "eval", "evaluation")


@dataclass
class Data:
    train: Any
    val: Any
    classes: list[str]
    left_out: Counter[str] = field(default_factory=Counter)
    """How many files in the class folders are not used, by reason."""

    def prepare_for(self, model: nn.Module, size: int | None) -> None:
        """Give an image folder the preprocessing that the model expects."""
        if isinstance(self.train, ImageFolder):
            config = timm.data.resolve_data_config({"img_size": size}, model=model)
            self.train.transform = timm.data.create_transform(**config, is_training=True)
            self.val.transform = timm.data.create_transform(**config)

    def train_loader(
        self, batch_size: int, seed: int, rank: int, ranks: int, workers: int, start: int = 0
    ) -> DataLoader[Any]:
        """An epoch from image `start` on, in an order that depends on the seed alone. All ranks get as many batches."""
        if len(self.train) < ranks:
            raise UserError(f"{len(self.train)} training images are too few for {ranks} ranks.")
        order = torch.randperm(len(self.train), generator=torch.Generator().manual_seed(seed)).tolist()[start:]
        return DataLoader(
            Subset(self.train, order[rank::ranks][: len(order) // ranks]),
            min(batch_size, len(self.train) // ranks),
            drop_last=True,
            num_workers=workers,
            worker_init_fn=_leave_process_group,
            # It seeds the workers. To draw from torch's own would shift a resumed run's random numbers.
            generator=torch.Generator().manual_seed((seed * ranks + rank) * 1_000_003 % 2**62 + start),
        )

    def val_loader(self, batch_size: int, rank: int, ranks: int, workers: int) -> DataLoader[Any]:
        """Each image goes to exactly one rank, with no padding."""
        mine = Subset(self.val, range(rank, len(self.val), ranks))
        own = torch.Generator()  # As above.
        return DataLoader(mine, batch_size, num_workers=workers, worker_init_fn=_leave_process_group, generator=own)


def _leave_process_group(_: int) -> None:
    """torchrun sends its SIGTERM to a rank's whole group, and the rank needs its workers until it has stopped."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)


def load_digits(size: int | None = None) -> Data:
    """The UCI handwritten digits (Alpaydin and Kaynak) that ship with scikit-learn, with a fifth held out."""
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    images = nn.functional.interpolate(images, size or DIGITS_SIZE, mode="bilinear").expand(-1, 3, -1, -1)
    labels = torch.tensor(digits.target)
    parts = model_selection.train_test_split(range(len(labels)), test_size=0.2, random_state=0, stratify=labels)
    train, val = (TensorDataset(images[part], labels[part]) for part in parts)
    return Data(train, val, classes=list(map(str, digits.target_names)))


def load_folder(root: Path, white_level: float | None = None) -> Data:
    """The classes are the training folders that hold an image, numbered in the order of their names."""
    left_out: Counter[str] = Counter()
    train, val = (_load_split(root, names, left_out, white_level) for names in (TRAIN_NAMES, VAL_NAMES))
    classes, val_classes = (sorted({split.classes[label] for label in split.targets}) for split in (train, val))
    if unknown := sorted(set(val_classes) - set(classes)):
        raise UserError(f"{Path(val.root, unknown[0])} is a class that {train.root} has no image of.")
    numbers = {name: number for number, name in enumerate(classes)}
    for split in (train, val):  # ImageFolder numbers each split by itself, and counts folders without images.
        split.samples = [(path, numbers[split.classes[label]]) for path, label in split.samples]
    return Data(train, val, classes, left_out)


def _load_split(root: Path, names: tuple[str, ...], left_out: Counter[str], white_level: float | None) -> ImageFolder:
    folder = next((root / name for name in names if (root / name).is_dir()), root / names[0])
    for needed in (root, folder):
        if not needed.is_dir():
            raise UserError(f"{needed} is not a folder. --data-dir needs train/ and val/, with a folder per class.")

    def is_image(path: str) -> bool:
        if reason := reason_to_leave_out(Path(path).relative_to(folder)):
            left_out[reason] += 1
        return not reason

    with blame(f"cannot read {folder}"):
        read = partial(read_image, white_level=white_level)
        split = ImageFolder(folder, loader=read, is_valid_file=is_image, allow_empty=True)
    if not split.samples:
        raise UserError(f"{folder} has no images in its class folders. Save them as JPEG or PNG.")
    return split
