"""The `fastmc` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`, which returns the exit status.
"""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence

import torch

from fastmc import __version__

COMMANDS = {
    "info": "show versions and backends",
    "check": "compare every available backend with the reference",
    "bench": "time each op beside PyTorch",
    "train": "train a model",
    "evaluate": "score a trained model on a data file",
    "predict": "run a trained model on typed text or a file",
}
_TO_SAVE_MEMORY = {
    "train": "lower --batch-size or --hidden-size, or give less --data",
    "evaluate": "divide --data, shorten its longest example, or lower --beams",
    "predict": "divide --data, shorten the longest text, or lower --beams",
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
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        message = f"out of memory: {_TO_SAVE_MEMORY.get(args.command, 'free some and try again')}"
    except KeyboardInterrupt:
        return 130
    print(f"fastmc {args.command}: error: {message}", file=sys.stderr)
    return 1


def _is_out_of_memory(error: Exception) -> bool:
    """Torch has a class for a full GPU, but raises a plain RuntimeError on a CPU."""
    said = re.search("can't allocate memory|out of memory|bad_alloc", str(error))
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or bool(said)
