"""The settings of a training run. Each field is both a flag of `fastmc train` and a key in the checkpoint."""

import dataclasses
import math
from typing import Any

# The rules that turn a file into tokens and splits are numbered, because a run must keep those it was trained with.
# Revision 2 added offsets in other units, Korean syllables, Ubuntu 1.0's turn marks and validation without repeats.
REVISION = 2


def setting(
    summary: str,
    *,
    low: float = 0,
    high: float = math.inf,
    choices: tuple[str, ...] = (),
    default: Any = dataclasses.MISSING,
) -> Any:
    """Declare a field with its help text, and its inclusive range or its choices.

    The presets supply the values. Only a setting that is added after a release needs a `default`, which is the value
    that the release's checkpoints get.
    """
    return dataclasses.field(default=default, metadata={"help": summary, "low": low, "high": high, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that all the models share."""

    epochs: int = setting("the maximum number of passes over the data", low=1)
    patience: int = setting("stop after this many epochs without a better validation score; 0 turns this off")
    batch_size: int = setting("the number of examples in a training step, over all processes", low=1)
    learning_rate: float = setting("Adam's learning rate", high=1)
    schedule: str = setting(
        "the learning rate's schedule; linear warms up, then decays to 0", choices=("constant", "linear")
    )
    weight_decay: float = setting("decoupled weight decay, as in AdamW", high=10)
    clip: float = setting("clip the gradient to this norm; 0 turns this off")
    averaging: float = setting("validate and store a moving average of the weights with this decay; 0 for none", high=1)
    dropout: float = setting("the dropout probability", high=0.99)
    hidden_size: int = setting("the model's width", low=1, high=8192)
    seed: int = setting("the seed for the initial weights, the order of examples and dropout", high=2**32 - 1)
    revision: int = setting(
        "the rules for reading, tokenising and splitting data; 1 is those of fastmc 0.2",
        low=1,
        high=REVISION,
        default=1,
    )

    @property
    def syllables(self) -> bool:
        """Whether each Korean syllable is a token."""
        return self.revision > 1

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, rule, kind = getattr(self, field.name), field.metadata, field.type
            if type(value) is not kind and (type(value), kind) != (int, float):
                expected = f"of type {getattr(kind, '__name__', kind)}"
            elif isinstance(value, str):
                expected = "" if value in rule["choices"] else f"one of {rule['choices']}"
            elif not rule["low"] <= value <= rule["high"]:
                upper_limit = f" and at most {rule['high']}" if rule["high"] < math.inf else ""
                expected = f"at least {rule['low']}{upper_limit}"
            else:
                expected = ""
            if expected:
                raise ValueError(f"{flag(field.name)} is {value!r}, but must be {expected}")
