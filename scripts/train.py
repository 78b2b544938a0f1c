"""Train a timm model. With no arguments: a small ResNet on scikit-learn's handwritten digits."""

import argparse
import copy
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any, cast

import timm
import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import ModelEmaV3
from torch import nn
from tqdm import tqdm

from training import output
from training.checkpoints import load_checkpoint, save_checkpoint
from training.data import Data, load_digits, load_folder
from training.errors import UserError, blame
from training.history import History
from training.ranks import Ranks, launch
from training.signals import stopping_on_sigterm
from updaters import NonFiniteError, StepResult, Updater, add_updater_args, create_updater_from_args


def train_epoch(updater: Updater, loader: Any, ranks: Ranks, history: History) -> bool:
    """Returns whether it came to the end of the epoch, and was not asked to stop before that."""
    model = cast(nn.Module, updater.model)  # Under torchrun, this is the DDP wrapper.
    dtype, left = next(model.parameters()).dtype, len(loader)
    bar = tqdm(total=len(loader), desc=f"epoch {len(history.epochs)}", leave=False, disable=ranks.rank > 0)

    def log(result: StepResult) -> None:
        history.add(result)
        bar.set_postfix(loss=f"{result.loss.item():.3f}", refresh=False)
        bar.update()

    model.train()
    with bar:
        for images, labels in ranks.batches(loader):
            with updater.autocast():
                loss = nn.functional.cross_entropy(model(images.to(dtype)).float(), labels)
            result = updater.apply(loss, weight=len(labels))
            updater.after_step(log, result)
            history.current["images"] += len(labels) * ranks.size
            left -= 1
            if updater.should_stop:
                break
        history.add(updater.flush())
    return not left


@torch.no_grad()
def evaluate(model: nn.Module, updater: Updater, loader: Any, ranks: Ranks) -> tuple[float, float]:
    """The mean loss, and top-1 accuracy in percent."""
    model.eval()
    ranks.share_statistics(model)
    totals, dtype = torch.zeros(3, device=ranks.device), next(model.parameters()).dtype
    for images, labels in ranks.batches(loader):
        with updater.autocast():
            logits = model(images.to(dtype)).float()
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        totals += torch.stack([losses, (logits.argmax(1) == labels).float(), torch.ones_like(losses)]).sum(1)
    ranks.add_up([totals])
    loss, correct, count = totals.tolist()
    return loss / count, 100 * correct / count


def build(args: argparse.Namespace, data: Data, ranks: Ranks) -> tuple[nn.Module, Updater]:
    with ranks.seeded(args.seed), blame(f"--model {args.model}"):
        model = timm.create_model(args.model, pretrained=args.pretrained, num_classes=len(data.classes))
    with blame(f"--model {args.model} cannot take these images (see --img-size)"), torch.no_grad():
        data.prepare_for(model, args.img_size)
        model.eval()(image := data.val[0][0].unsqueeze(0))
    if min(args.batch_size, len(data.train) // ranks.size) == 1:
        fix = "Raise --batch-size or --img-size" if args.batch_size == 1 else "Add training images"
        with blame(f"--model {args.model} cannot train on batches of one image, as BatchNorm needs more. {fix}"):
            copy.deepcopy(model).train()(image)
    halves = {"bf16-true": "bfloat16", "fp16-true": "float16", "16-true": "float16"}
    model.to(ranks.device, getattr(torch, args.model_dtype or halves.get(str(args.precision).lower(), "float32")))
    with blame(f"--opt {args.opt}"):
        optimizer = create_optimizer_v2(model, args.opt, lr=args.lr, weight_decay=args.weight_decay)
    ema = ModelEmaV3(model, decay=args.model_ema_decay).float() if args.model_ema else None
    with blame("flags"):
        return model, create_updater_from_args(ranks.wrap(model), optimizer, args, device=ranks.device, ema=ema)


def add_schedule(updater: Updater, args: argparse.Namespace, updates_per_epoch: int) -> None:
    updater.scheduler, _ = create_scheduler_v2(
        updater.optimizer,
        args.sched,
        num_epochs=args.epochs,
        decay_epochs=math.ceil(args.epochs / 3),
        warmup_epochs=args.warmup_epochs,
        step_on_epochs=False,
        updates_per_epoch=updates_per_epoch,
    )


def main(args: argparse.Namespace, ranks: Ranks) -> None:
    # A new folder is named by the clock, which may tick between two ranks.
    folder = ranks.from_first(output.choose_folder(args.output, args.resume, args.model))
    data = load_folder(args.data_dir, args.white_level) if args.data_dir else load_digits(args.img_size)
    model, updater = build(args, data, ranks)
    share = ranks.rank, ranks.size, args.workers
    whole: Any = data.train_loader(args.batch_size, 0, *share)
    updates_per_epoch = math.ceil(len(whole) / updater.accum_steps)
    add_schedule(updater, args, updates_per_epoch)
    history = History()
    if args.resume:
        history = load_checkpoint(args.resume, data.classes, model, updater)
        # The schedule counts updates, and another batch size or number of ranks changes how many an epoch has.
        images_per_update = whole.batch_size * ranks.size * updater.accum_steps
        updater.num_updates = history.updates_made(updates_per_epoch, images_per_update)
    val = data.val_loader(args.batch_size, *share)
    for _ in val:  # A damaged image stops the run now, and not after an epoch of work.
        pass
    if ranks.rank == 0:
        with blame(f"--output {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
        print(f"{updater} on {ranks.size} x {ranks.device.type}")
        if data.left_out:
            print("Files left out:", ", ".join(f"{count} {reason}" for reason, count in data.left_out.items()))

    save = partial(save_checkpoint, folder, args.model, data.classes, model, updater, history, ranks.rank)
    if len(history.epochs) >= args.epochs:  # The last run may have died between two of its files.
        if args.opt_shard_state or args.resume.is_dir():
            save()
        if ranks.rank == 0:
            output.write_reports(folder, history)
    with stopping_on_sigterm(updater):
        while len(history.epochs) < args.epochs and not updater.should_stop:
            seed = args.seed * 100_003 + len(history.epochs)
            if not history.current or history.current["ranks"] != ranks.size:
                ranks.seed(seed * ranks.size + ranks.rank)  # Each epoch has its own random numbers, for a resume.
            history.begin_epoch(updater.get_average_lr(), ranks.size)
            loader = data.train_loader(args.batch_size, seed, *share, start=int(history.current["images"]))
            if finished := train_epoch(updater, loader, ranks, history):
                loss, top1 = evaluate(model, updater, val, ranks)
                row = history.end_epoch(loss, top1)
                if updater.ema:
                    _, row["eval_top1_ema"] = evaluate(updater.ema.module, updater, val, ranks)
            save()
            if finished and ranks.rank == 0:
                output.write_reports(folder, history)
                print("  ".join(f"{name} {value:.4g}" for name, value in row.items()))

    if ranks.rank == 0 and len(history.epochs) < args.epochs:
        print(f"Stopped on request. To go on, add --resume {folder / output.CHECKPOINT}")
    elif ranks.rank == 0:
        print(updater.report())
        print(f"top-1 {history.epochs[-1]['eval_top1']:.2f}% on {len(data.val)} held-out images. Results: {folder}")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="an image folder with train/ and val/ (default: the digits)")
    parser.add_argument("--white-level", type=float, help="white in images of over 8 bits, such as 4095 for 12 bits")
    parser.add_argument("--model", default="test_resnet", help="any timm model (default: %(default)s)")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--img-size", type=int, help="default: 32 for the digits, else the model's own")
    parser.add_argument("--opt", default="adamw", help="any timm optimizer (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--weight-decay", type=float, default=0.05)
    parser.add_argument("--sched", default="cosine", choices=["cosine", "tanh", "poly", "step", "none"])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--warmup-epochs", type=int, default=1)
    parser.add_argument("-b", "--batch-size", type=int, default=32, help="on each device (default: %(default)s)")
    parser.add_argument("--model-ema", action="store_true")
    parser.add_argument("--model-ema-decay", type=float, default=0.98, help="default: %(default)s, for short runs")
    parser.add_argument("-j", "--workers", type=int, default=0, help="processes that load images")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--output", type=Path, help="default: a new folder in output/")
    parser.add_argument("--resume", type=Path, help=f"an earlier run's {output.CHECKPOINT}, or its {output.STATE}/")
    add_updater_args(parser)
    args = parser.parse_args()
    limits = {"epochs": 1, "batch_size": 1, "img_size": 1, "white_level": 1, "warmup_epochs": 0, "workers": 0}
    for name, least in limits.items():
        if getattr(args, name) is not None and not getattr(args, name) >= least:
            raise UserError(f"--{name.replace('_', '-')} {getattr(args, name)} is too small. Pass {least} or more.")
    if not 0 <= args.model_ema_decay < 1:
        raise UserError(f"--model-ema-decay {args.model_ema_decay} is out of range. Pass a number from 0 to below 1.")
    return args


if __name__ == "__main__":
    try:
        launch(main, parse_args())
    except UserError as error:
        sys.exit(error.line())
    except NonFiniteError as error:
        sys.exit(f"error: {error}\n\n{error.report}")
