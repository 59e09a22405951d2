"""The command line: ``python -m sparsemod check``."""

import argparse
import sys

from sparsemod.testing import _self_check


def main() -> int:
    parser = argparse.ArgumentParser("python -m sparsemod")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "try sparsemod on every device of this machine"
    check = commands.add_parser("check", help=summary, description=f"{summary.capitalize()}.")
    check.add_argument("--speed", action="store_true", help="also time each backend and its peers")
    return 0 if _self_check.run(parser.parse_args().speed) else 1


if __name__ == "__main__":
    sys.exit(main())
