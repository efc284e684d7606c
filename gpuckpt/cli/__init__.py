"""The command line. Each command is a module with `add_arguments` and `run`."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..core.errors import CheckpointError, DeviceError, printable
from . import convert, diff, doctor, load, ls, show, verify
from .terminal import COULD_NOT_RUN, complain, without_secrets

_COMMANDS = (load, ls, show, verify, diff, convert, doctor)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(without_secrets(message)))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gpuckpt",
        description="Restore sharded, sliced checkpoints straight into GPU memory.",
        epilog="Exit status: 0 success, 1 damage or a difference found, 2 could not run.",
    )
    parser.add_argument("--version", action="version", version=f"gpuckpt {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
            status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `gpuckpt ls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CheckpointError, DeviceError, MemoryError, OSError, ValueError) as error:
        for problem in getattr(error, "problems", [error]):
            complain(problem)
        return COULD_NOT_RUN
    except KeyboardInterrupt:
        complain("interrupted")
        return 130
    return status
