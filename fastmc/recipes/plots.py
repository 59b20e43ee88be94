"""The pictures of `fastmc predict --plot`: BiDAF's attention, the DMN's gates and ReCoSa's relevance."""

import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastmc.recipes.bidaf import BiDAFRecipe
from fastmc.recipes.console import printable, say
from fastmc.recipes.output import replacing
from fastmc.recipes.readers.squad import Question
from fastmc.recipes.recipe import Prediction, Recipe
from fastmc.recipes.text import spans

try:
    import matplotlib
    from matplotlib import font_manager
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
except ImportError as error:
    raise ImportError("--plot needs matplotlib: pip install matplotlib") from error

FORMATS = (".png", ".svg", ".pdf")
_MAX_TOKENS = 60  # A plot shows this many of a passage's tokens, around the answer.
_MAX_ROWS = 150
_ROW_INCHES = 0.27


def check_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot is {path}, but must end in one of {', '.join(FORMATS)}")


def draw(path: Path, recipe: Recipe[Any, Any], example: Any, prediction: Prediction) -> None:
    if isinstance(recipe, BiDAFRecipe):
        _attention(path, example, prediction, recipe)
    elif "gates" in prediction:
        _gates(path, example.question, prediction)
    else:
        _relevance(path, prediction)


def _attention(path: Path, example: Question, prediction: Prediction, recipe: BiDAFRecipe) -> None:
    weights, syllables = recipe.attention(example), recipe.settings.syllables
    places = spans(example.passage, syllables)
    in_answer = [index for index, (start, _) in enumerate(places) if prediction["start"] <= start < prediction["end"]]
    start = max(0, min((in_answer[0] + in_answer[-1] - _MAX_TOKENS) // 2, len(places) - _MAX_TOKENS))
    tokens = [example.passage[slice(*place)] for place in places[start : start + _MAX_TOKENS]]
    rows = [example.question[slice(*place)] for place in spans(example.question, syllables)[:_MAX_ROWS]]
    title = f"{_label(example.question)}  \u2192  {_label(prediction['answer'])}"
    with _axes(path, title, (0.2 * len(tokens), _ROW_INCHES * len(rows)), [*tokens, *rows]) as axes:
        _heatmap(axes, weights[start : start + _MAX_TOKENS, :_MAX_ROWS].T.tolist(), rows, "attention")
        axes.set_xticks(range(len(tokens)), map(_label, tokens), rotation=90)
        corner = in_answer[0] - start - 0.5, -0.5
        axes.add_patch(Rectangle(corner, len(in_answer), len(rows), fill=False, edgecolor="#d95f02", linewidth=2))
        part = f", tokens {start + 1} to {start + len(tokens)} of {len(places)}"
        axes.set(xlabel=f"passage{part * (len(tokens) < len(places))}; the answer is boxed", ylabel="question")


def _gates(path: Path, question: str, prediction: Prediction) -> None:
    facts, columns = prediction["facts"][-_MAX_ROWS:], [column[-_MAX_ROWS:] for column in prediction["gates"]]
    title = f"{_label(question)}  \u2192  {_label(prediction['answer'].replace(',', ', '))}"
    with _axes(path, title, (0.8 * len(columns), _ROW_INCHES * len(facts)), facts) as axes:
        _heatmap(axes, list(zip(*columns, strict=True)), facts, "gate")
        axes.set_xticks(range(len(columns)), [f"pass {number + 1}" for number in range(len(columns))])
        for x, column in enumerate(columns):
            for y, gate in enumerate(column):
                if gate >= 0.05:
                    axes.text(x, y, f"{gate:.2f}", ha="center", va="center", color="white" if gate > 0.6 else "black")


def _relevance(path: Path, prediction: Prediction) -> None:
    turns, shares = prediction["turns"][-_MAX_ROWS:], prediction["relevance"][-_MAX_ROWS:]
    with _axes(path, f"\u2192  {_label(prediction['response'])}", (3, 1.3 * _ROW_INCHES * len(turns)), turns) as axes:
        axes.bar_label(axes.barh(range(len(turns)), shares, color="#2171b5"), fmt="%.2f", padding=3)
        axes.set_yticks(range(len(turns)), map(_label, turns))
        axes.set(xlim=(0, 1), ylim=(len(turns) - 0.5, -0.5), xlabel="share of the response's attention")
        axes.spines[["top", "right"]].set_visible(False)


def _label(text: str) -> str:
    text = printable(text)
    return text if len(text) <= 70 else text[:69] + "\u2026"


def _heatmap(axes: Any, values: Sequence[Sequence[float]], rows: Sequence[str], label: str) -> None:
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_yticks(range(len(rows)), map(_label, rows))
    width = axes.figure.get_figwidth()
    axes.figure.colorbar(image, cax=axes.inset_axes((1 + 0.12 / width, 0, 0.12 / width, 1)), label=label)


@contextmanager
def _axes(path: Path, title: str, inches: tuple[float, float], labels: Iterable[str]) -> Iterator[Any]:
    """Yield axes of the given size, then save the figure. The picture grows around the axes to fit the labels."""
    fonts = _fonts(title + "".join(map(_label, labels)))
    style: Any = {"text.parse_math": False, "text.usetex": False, "font.family": fonts, "font.size": 9}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(max(inches[0], 1.5), max(inches[1], 1)))
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_title(textwrap.fill(title, 100), fontweight="bold")
        yield axes
        with replacing(path) as stream:
            figure.savefig(stream, format=path.suffix[1:].lower(), dpi=130, bbox_inches="tight")


def _fonts(text: str) -> list[str]:
    """Choose the default font, followed by installed fonts for the characters of `text` that it lacks."""
    chosen, missing = [], set(text)
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != "DejaVu Sans", font.name)):
        if missing and font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name:
            glyphs = font_manager.get_font(font.fname).get_charmap()
            if covered := {character for character in missing if ord(character) in glyphs}:
                chosen.append(font.name)
                missing -= covered
    if missing:
        say(f"No installed font has {''.join(sorted(missing)[:10])}, so the plot shows boxes: install Noto fonts.")
    return chosen
