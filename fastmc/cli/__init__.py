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
    "info": "show the installed versions, and which backends can run here",
    "check": "check each available backend's results against the plain PyTorch reference",
    "bench": "time each op against the fastest stock PyTorch equivalent",
    "train": "train a model",
    "evaluate": "score a trained model on a data file",
    "predict": "run a trained model on typed text or a file",
}
_OUT_OF_MEMORY_ADVICE = {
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
        if argv[:1] == [name]:  # Only the chosen command is imported, since some are slow to import.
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
        message = f"out of memory: {_OUT_OF_MEMORY_ADVICE.get(args.command, 'free some and try again')}"
    except KeyboardInterrupt:
        return 130
    print(f"fastmc {args.command}: error: {message}", file=sys.stderr)
    return 1


def _is_out_of_memory(error: Exception) -> bool:
    """Torch has an exception class for a full GPU, but raises a plain RuntimeError on a CPU."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return bool(re.search("can't allocate memory|out of memory|bad_alloc", str(error)))
