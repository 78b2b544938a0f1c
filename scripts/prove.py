"""Experiments on real training, each beside the plain torch loop. docs/benchmarks.md has the results."""

import argparse
from pathlib import Path

from proofs import micro_batches, muon_curve, nan_batches, quality, small_updates


def main() -> None:
    modules = {
        "lm": micro_batches,
        "muon": muon_curve,
        "nan": nan_batches,
        "quality": quality,
        "small-updates": small_updates,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "experiment", choices=modules, help=" ".join(f"{name}: {each.__doc__}" for name, each in modules.items())
    )
    parser.add_argument("--chart", type=Path, help="a PNG to write, for lm and muon")
    parser.add_argument("--updates", type=int, default=30, help="for lm and muon")
    parser.add_argument("--bfloat16", action="store_true", help="one more curve for lm; very slow on many CPUs")
    parser.add_argument("--seeds", type=int, default=3, help="for quality")
    parser.add_argument(
        "--tasks", nargs="+", choices=quality.TASKS, default=list(quality.TASKS), help="for quality; by default all"
    )
    args = parser.parse_args()
    for name in ("updates", "seeds"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be 1 or more")
    arguments = {
        "lm": (args.updates, args.bfloat16, args.chart),
        "muon": (args.updates, args.chart),
        "quality": (args.seeds, args.tasks),
    }
    modules[args.experiment].run(*arguments.get(args.experiment, ()))


if __name__ == "__main__":
    main()
