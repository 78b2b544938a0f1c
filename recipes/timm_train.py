"""The skeleton of timm's train.py with an updater, in timm's order and with its ways to resume.

python recipes/timm_train.py --epochs 2
python recipes/timm_train.py --epochs 4 --resume output/timm/last.pth.tar
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from timm import create_model
from timm.models import load_checkpoint, resume_checkpoint
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import Tensor, nn

from updaters import Updater, add_updater_args, create_updater_from_args, resolve_device


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a timm model on made-up images.")
    parser.add_argument("--model", default="test_resnet")
    parser.add_argument("--opt", default="adamw")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--warmup-epochs", type=int, default=1)
    parser.add_argument("--model-ema", action="store_true")
    parser.add_argument("--model-ema-decay", type=float, default=0.9)
    parser.add_argument("--resume", help="a checkpoint from this script or from timm's")
    parser.add_argument("--no-resume-opt", action="store_true", help="resume the weights and the epoch alone")
    parser.add_argument("--start-epoch", type=int)
    parser.add_argument("--output", default="output/timm")
    add_updater_args(parser)  # --amp, --clip-grad, --grad-accum-steps, ... timm's own parser has these already.
    return parser.parse_args(argv)


def train(model: nn.Module, loader: Sequence[tuple[Tensor, Tensor]], args: argparse.Namespace) -> Updater:
    device = resolve_device(args.device)
    model.to(device, getattr(torch, args.model_dtype or "float32"))
    optimizer = create_optimizer_v2(model, args.opt, lr=args.lr, weight_decay=0.05)

    # timm loads the optimizer and the scaler here too. Now they wait for the updater.
    resume_epoch = resume_checkpoint(model, args.resume) if args.resume else None

    model_ema = None
    if args.model_ema:
        model_ema = ModelEmaV3(model, decay=args.model_ema_decay).float()
        if args.resume:
            load_checkpoint(model_ema.module, args.resume, use_ema=True)

    # timm wraps the model in DDP here, and builds the loaders.
    updates_per_epoch = math.ceil(len(loader) / args.grad_accum_steps)
    scheduler, num_epochs = create_scheduler_v2(
        optimizer,
        num_epochs=args.epochs,
        warmup_epochs=args.warmup_epochs,
        step_on_epochs=False,  # --sched-on-updates
        updates_per_epoch=updates_per_epoch,
    )
    start_epoch = args.start_epoch if args.start_epoch is not None else resume_epoch or 0

    # The updater comes last, since it takes all of the above.
    updater = create_updater_from_args(model, optimizer, args, scheduler=scheduler, ema=model_ema)
    resume_updater(updater, args, start_epoch * updates_per_epoch)

    Path(args.output).mkdir(parents=True, exist_ok=True)
    saver = CheckpointSaver(
        model, updater, args, model_ema, amp_scaler=updater.scaler, checkpoint_dir=args.output, decreasing=True
    )
    for epoch in range(start_epoch, num_epochs):
        loss = train_one_epoch(model, loader, updater)
        print(f"epoch {epoch}: loss {loss:.4f}, {updater.num_updates} updates, lr {updater.get_average_lr():.2e}")
        saver.save_checkpoint(epoch, metric=loss)
    return updater


def resume_updater(updater: Updater, args: argparse.Namespace, updates_before_start: int) -> None:
    """The count of updates sets the learning rate, and tells the EMA that it has begun."""
    if args.resume and not args.no_resume_opt:
        with torch.serialization.safe_globals([argparse.Namespace]):
            checkpoint = torch.load(args.resume, map_location="cpu", weights_only=True)
        from_timm = "updater" not in checkpoint["optimizer"]  # timm's script saves no count.
        # With strict=False, --model-ema may be added or dropped, as in timm.
        updater.load_state_dict(checkpoint, strict=False, num_updates=updates_before_start if from_timm else None)
    if args.no_resume_opt or args.start_epoch is not None:
        updater.num_updates = updates_before_start  # In place of timm's scheduler.step_update(...).


def train_one_epoch(model: nn.Module, loader: Sequence[tuple[Tensor, Tensor]], updater: Updater) -> float:
    weight = next(model.parameters())
    losses: list[float] = []
    for images, labels in loader:
        with updater.autocast():
            loss = nn.functional.cross_entropy(model(images.to(weight)), labels.to(weight.device))
        updater.apply(loss)  # It also steps the scheduler and the EMA, unless the update is skipped.
        updater.after_step(lambda loss: losses.append(loss.item()), loss)
    updater.flush()  # In place of timm's last_accum_steps.
    return sum(losses) / len(losses)


def convert_for_timm(source: str | Path, target: str | Path) -> None:
    """The way back: timm's script expects the optimizer's own state where this one saves the updater's."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        checkpoint = torch.load(source, map_location="cpu", weights_only=True)
    checkpoint["optimizer"] = checkpoint["optimizer"]["optimizer"]
    torch.save(checkpoint, target)


def main() -> None:
    args = parse_args()
    torch.manual_seed(0)
    # Each image is noise, and its label is the channel that is brighter.
    labels = torch.randint(3, (11, 16))
    images = torch.randn(11, 16, 3, 32, 32) + nn.functional.one_hot(labels)[..., None, None]
    train(create_model(args.model, num_classes=3), list(zip(images, labels, strict=True)), args)


if __name__ == "__main__":
    main()
