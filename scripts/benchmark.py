"""Measure the update step beside its peers, and print Markdown tables. docs/benchmarks.md has the method."""

import argparse
import logging
import platform
import sys
from pathlib import Path

import torch

from bench import compilers, count_parts, folders, host, muon, rank_parts, speed_parts, weights, workloads
from bench.contenders import import_baseline
from updaters import resolve_device

ALL = *host.PARTS, *speed_parts.PARTS, compilers.compilers, *count_parts.PARTS, *weights.PARTS, folders.folders
PARTS = {part.__name__: [part] for part in (*ALL, muon.muon, *rank_parts.PARTS)}
GROUPS = {
    "speed": speed_parts.PARTS,
    "memory": (count_parts.bytes_per_parameter, count_parts.checkpoints),
    "ranks": rank_parts.PARTS,
}


def main() -> None:
    choices = {**PARTS, **GROUPS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="xla runs a comparison of its own")
    parser.add_argument("--parts", nargs="+", choices=choices, default=list(PARTS), help="the last 3 are groups")
    parser.add_argument("--models", nargs="+", default=workloads.MODELS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--images", type=int, default=2, help="in a batch; the passes over them take most of the time")
    parser.add_argument("--cycles", type=int, default=1, help="of watch_every, in the part called health")
    parser.add_argument("--layers", type=int, default=12, help="of the transformer whose memory is measured")
    parser.add_argument("--muon-width", type=int, default=256, choices=(128, 256, 768), help="at which Muon is timed")
    parser.add_argument("--steps", type=int, default=10_000, help="the length of the run that looks for leaks")
    parser.add_argument("--baseline", type=Path, help="a checkout of another version, to race as one more contender")
    parser.add_argument("--chart", type=Path, help="a PNG of the update phase to write")
    parser.add_argument("--memory-chart", type=Path, help="a PNG of the bytes per parameter to write")
    args = parser.parse_args()
    if args.rounds < 3:
        parser.error("--rounds must be 3 or more, to give a spread")
    if min(args.images, args.cycles, args.layers) < 1:
        parser.error("--images, --cycles and --layers must be 1 or more")
    try:
        args.device = resolve_device(args.device)
        args.baseline_path, args.baseline = args.baseline, args.baseline and import_baseline(args.baseline)
    except (ValueError, ImportError) as error:
        sys.exit(f"error: {error}")
    logging.disable(logging.WARNING)
    print(f"torch {torch.__version__} on {args.device}, {platform.machine()}, {torch.get_num_threads()} threads")
    chosen = [part for name in args.parts for part in choices[name]]
    for part in [speed_parts.xla] if args.device.type == "xla" else chosen:
        part(args)


if __name__ == "__main__":
    main()
