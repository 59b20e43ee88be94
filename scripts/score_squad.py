"""Print the exact match and F1 of a file of SQuAD predictions in the leaderboard's format."""

import argparse
from pathlib import Path

from fastmc.recipes.metrics import answer_scores
from fastmc.recipes.readers.json_file import read_json
from fastmc.recipes.readers.squad import read_squad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the SQuAD file with the true answers")
    parser.add_argument("predictions", type=Path, help="a JSON object that maps each question's id to an answer")
    args = parser.parse_args()
    answers = read_json(args.predictions)
    scores = [answer_scores(answers[q.id].expect(str), q.answers, q.passage) for q in read_squad(args.data)]
    for name, column in zip(("exact_match", "f1"), zip(*scores, strict=True), strict=True):
        print(f"{name} {sum(column) / len(scores):.3f}")


if __name__ == "__main__":
    main()
