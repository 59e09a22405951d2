"""The command line: ``python -m sparsemod check``."""

import argparse
import sys

from sparsemod.testing import _self_check


def main() -> int:
    parser = argparse.ArgumentParser("python -m sparsemod")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "try sparsemod on every device of this machine"
    commands.add_parser("check", help=summary, description=f"{summary.capitalize()}.")
    parser.parse_args()
    return 0 if _self_check.run() else 1


if __name__ == "__main__":
    sys.exit(main())
