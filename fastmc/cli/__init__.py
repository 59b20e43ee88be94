"""The `fastmc` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`, which returns the exit status.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from fastmc import __version__

COMMANDS = {
    "info": "show versions and backends",
    "check": "compare every available backend with the reference",
    "bench": "time each op beside PyTorch",
    "train": "train a model",
    "evaluate": "score a trained model on a data file",
    "predict": "run a trained model on typed text",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="fastmc", description="Fused attention and recurrent kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fastmc {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # import only what will run
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        return int(command.run(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"fastmc {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
