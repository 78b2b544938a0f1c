"""Models, each with a function that gives its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

MODELS = ("resnet50", "vit_small_patch16_224", "mobilenetv3_small_100")


@dataclass
class Workload:
    model: nn.Module
    loss: Callable[[nn.Module], Tensor]


def classifier(model: nn.Module, shape: tuple[int, ...], device: torch.device) -> Workload:
    inputs, labels = torch.randn(shape).to(device), torch.arange(shape[0]).remainder(10).to(device)
    return Workload(model.to(device), lambda model: nn.functional.cross_entropy(model(inputs), labels))


def timm_model(name: str) -> nn.Module:
    import timm  # It takes seconds, which the processes that measure memory can save.

    torch.manual_seed(0)
    return timm.create_model(name)


def vision(name: str, device: torch.device, images: int) -> Workload:
    """A real forward and backward pass, on images of 224 by 224."""
    return classifier(timm_model(name), (images, 3, 224, 224), device)


def transformer(layers: int, width: int, dtype: torch.dtype, device: torch.device) -> Workload:
    """A real forward and backward pass, on so few tokens that the activations take almost no memory."""
    torch.manual_seed(0)
    layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, norm_first=True, device=device, dtype=dtype)
    tokens = torch.randn(4, 1, width, device=device, dtype=dtype)
    model = nn.Sequential(*(layer() for _ in range(layers)))
    return Workload(model, lambda model: model(tokens).float().square().mean())


def tiny_mlp(device: torch.device, hidden_layers: int = 2) -> Workload:
    torch.manual_seed(0)
    layers = [each for _ in range(hidden_layers) for each in (nn.Linear(32, 32), nn.Tanh())]
    return classifier(nn.Sequential(*layers, nn.Linear(32, 10)), (16, 32), device)


class _Handout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.ones((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        return None, *(gradient * scale for gradient in ctx.gradients)


def fixed_gradients(model: nn.Module) -> Workload:
    """A backward pass that only hands out new gradients, for where a real one is too slow or does not exist."""
    torch.manual_seed(0)
    gradients = [torch.randn_like(parameter) for parameter in model.parameters()]
    return Workload(model, lambda model: _Handout.apply(gradients, *model.parameters()))


def vision_weights(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Workload:
    return fixed_gradients(timm_model(name).to(device, dtype))


def bare_tensors(count: int, size: int, device: torch.device) -> Workload:
    return fixed_gradients(nn.ParameterList(torch.randn(size) for _ in range(count)).to(device))
