"""`python -m structdrop build` and `python -m structdrop check`."""

import argparse
import sys

from ._commands import build, check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m structdrop")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, command in (("build", build), ("check", check)):
        commands.add_parser(name, help=command.__doc__, description=command.__doc__).set_defaults(
            run=command.run
        )
    status: int = parser.parse_args().run()
    return status


if __name__ == "__main__":
    sys.exit(main())
