"""`python -m structdrop build`, `check` and `show`."""

import argparse
import sys

from ._commands import build, check, show


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m structdrop")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, command in (("build", build), ("check", check), ("show", show)):
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        options.set_defaults(run=command.run)
        if command is show:
            show.add_arguments(options)
    arguments = vars(parser.parse_args(argv))
    status: int = arguments.pop("run")(**arguments)
    return status


if __name__ == "__main__":
    sys.exit(main())
