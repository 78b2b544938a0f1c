"""Memory and traffic of large models on many GPUs, worked out from their shapes and the library's own buckets."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from updaters._ranks.buckets import BUCKET_BYTES, buckets
from updaters._ranks.exchange import OwnerExchange
from updaters._ranks.owners import assign_evenly, bucket_bytes
from updaters._weights.storage import WeightStorage


class Shapes(NamedTuple):
    """A decoder with grouped queries, a gated MLP and an untied head, as Llama is."""

    layers: int
    width: int
    keys: int
    hidden: int
    vocabulary: int

    def layer(self) -> list[tuple[int, ...]]:
        _, width, keys, hidden, _ = self
        return [*[(width, width), (keys, width)] * 2, *[(hidden, width)] * 3, *[(width,)] * 2]

    def weights(self) -> list[Tensor]:
        table = self.vocabulary, self.width
        shapes = [table, *self.layer() * self.layers, (self.width,), table]
        return [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]


MODELS = {"1B": Shapes(22, 2048, 256, 5632, 32_000), "8B": Shapes(32, 4096, 1024, 14_336, 128_256)}


class Plan(NamedTuple):
    """In bytes, for bfloat16 weights, AdamW with 32-bit state, and an update of one micro-batch."""

    memory: float
    """On the fullest rank, without activations."""
    sent: float
    """By a rank, on average."""
    in_turn: float
    """What the busiest link carries in each collective, added up. Over the bandwidth, it is the time that they take."""
    collectives: int


def ddp(weights: list[Tensor], ranks: int) -> Plan:
    """A ring all-reduce. `process_group` alone is the same."""
    size = sum(each.nbytes for each in weights)
    sent = 2 * size * (ranks - 1) / ranks
    return Plan(8 * size, sent, sent, len(list(buckets(weights, limit=BUCKET_BYTES))))


def fsdp(shapes: Shapes, ranks: int) -> Plan:
    """Each layer is gathered twice, and its gradient scattered. The embedding and the head form the root, which is
    gathered once and stays so, beside two layers and one's gradient."""
    size, root = sum(each.nbytes for each in shapes.weights()), 4 * shapes.vocabulary * shapes.width
    sent = (3 * size - root) * (ranks - 1) / ranks
    memory = 8 * size / ranks + 2 * root + 3 * (size - root) / shapes.layers
    return Plan(memory, sent, sent, 3 * shapes.layers + 2)


def owners(weights: list[Tensor], ranks: int) -> Plan:
    """`process_group` with `shard_state`. A broadcast is a pipeline, in which each link carries the bucket once."""
    table: dict[int, tuple[Tensor, int]] = {}
    assign_evenly(weights, table, ranks, Tensor.numel)
    owned = [[each for each, owner in table.values() if owner == rank] for rank in range(ranks)]
    unused: Any = None
    group: Any = SimpleNamespace(rank=lambda: 0, size=lambda: ranks)
    storages = [WeightStorage(each, unused) for each in weights]
    exchange = OwnerExchange(group, torch.device("meta"), table)
    limit = exchange.limit = bucket_bytes(storages)
    size, others = sum(each.nbytes for each in weights), (ranks - 1) / ranks
    sent, in_turn = 2 * size * others, float(size)
    collectives = sum(len(list(buckets(each, limit=limit))) for each in owned)
    for _, shares, relayed in (piece for each in exchange.buckets(storages) for piece in each.pieces(limit // 2)):
        whole, largest = 2 * sum(shares), 2 * max(shares)
        sent += 2 * whole * others / ranks if relayed else 0
        in_turn += (whole + 2 * largest) * others if relayed else max(largest * (ranks - 1), whole - 2 * min(shares))
        collectives += 1 + relayed
    # The weights, an owner's sums and state, the largest gradient, and two buckets in flight with what they bring.
    fullest = max(sum(each.nbytes for each in portion) for portion in owned)
    return Plan(size + 8 * fullest + max(each.nbytes for each in weights) + 10 * limit, sent, in_turn, collectives)
