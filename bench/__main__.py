"""Runs every CPU benchmark several times, stores a summary, and rewrites the tables of docs/performance.md.

    python -m bench [--runs 3] [--squad dev-v1.1.json] [--only frozen scan ...]

Each run is `pytest bench` in a fresh process, on the same inputs.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import report, summary

ROOT = Path(__file__).resolve().parent.parent
SEPARATE = ("frozen", "scan", "drawn", "outside")  # Each of these tables comes from one file.


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3, help="how many times to run each benchmark")
    parser.add_argument("--squad", type=Path, help="a SQuAD file, whose questions the pretrained encoder embeds")
    parser.add_argument("--only", nargs="+", choices=SEPARATE, help="measure these tables alone, and keep the others")
    args = parser.parse_args()
    options = ["--quiet", "--benchmark-quiet", *([f"--squad={args.squad.resolve()}"] if args.squad else [])]
    with TemporaryDirectory() as folder:
        times = [Path(folder, f"run{index}.json") for index in range(args.runs)]
        for path in times:
            python(
                "-m",
                "pytest",
                *([f"bench/test_{name}.py" for name in args.only] if args.only else ["bench"]),
                *options,
                f"--benchmark-json={path}",
            )
        memory = Path(folder, "memory.json")
        if not args.only:
            python("-m", "bench.memory", str(memory))
        runs, peaks = (
            [json.loads(path.read_bytes()) for path in times],
            {} if args.only else json.loads(memory.read_bytes()),
        )
    new = summary.summarise(runs, peaks)
    summary.save(summary.merged(summary.load(), new) if args.only else new)
    report.main()


if __name__ == "__main__":
    main()
