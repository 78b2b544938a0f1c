"""A NaN batch now and then ruins the plain loop and the GradScaler recipe, but not the updater."""

import math

import timm
import torch
from torch import nn

from training.data import load_digits
from updaters import create_updater


def digits_top1(loop: str, nan_every: int | None, epochs: int = 10) -> float:
    data = load_digits()
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=10)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), lr=1e-3), torch.amp.GradScaler("cpu")
    updater = create_updater(model, optimizer)
    batches = (batch for epoch in range(epochs) for batch in data.train_loader(32, epoch, 0, 1, 0))
    for step, (images, labels) in enumerate(batches, 1):
        if nan_every and step % nan_every == 0:
            images = images * math.nan
        loss = nn.functional.cross_entropy(model(images), labels)
        if loop == "updaters":
            updater.apply(loss)
        elif loop == "GradScaler recipe":
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
    images, labels = data.val.tensors
    return 100 * (model.eval()(images).argmax(1) == labels).float().mean().item()


def run() -> None:
    for loop in ("plain loop", "GradScaler recipe", "updaters"):
        print(f"{loop}: top-1 {digits_top1(loop, None):.1f}%, and {digits_top1(loop, 50):.1f}% with a NaN batch in 50")
