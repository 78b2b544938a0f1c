"""`python -m updaters check`: is the library right, and how fast is it, on this device?"""

import argparse
import sys

from ._selftest.check import check
from ._selftest.machine import find_machine


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m updaters")
    about = "Compare short runs with a float64 loop, and time the update. Exits with 1 if a result is wrong."
    command = parser.add_subparsers(required=True, dest="command").add_parser("check", help=about, description=about)
    command.add_argument("--device", default="auto", help="auto (the best one present), cpu, cuda, mps, xla, ...")
    args = parser.parse_args(argv)
    try:
        machine = find_machine(args.device)
    except (ValueError, ImportError) as error:
        command.error(str(error))
    with machine.process_group():
        return 0 if check(machine) else 1


if __name__ == "__main__":
    sys.exit(main())
