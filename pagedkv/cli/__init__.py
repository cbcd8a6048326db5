"""The command line. A command is a module with `add_arguments(parser)` and `run(args) -> int`."""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import Sequence

COMMANDS = {
    "demo": "write a cache, fork a sequence and compute attention",
    "doctor": "describe this machine and diagnose installation problems",
    "bench": "time attention on a given shape",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit status."""
    arguments = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="pagedkv", description="Paged attention kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        # Only the selected command is imported, because the others need torch.
        if arguments[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
    args = parser.parse_args(arguments)
    try:
        return module.run(args)
    except (ValueError, TypeError, RuntimeError) as error:
        print(f"pagedkv {args.command}: {error}", file=sys.stderr)
        return 1
