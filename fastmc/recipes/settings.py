"""Settings. Each field is a flag of `fastmc train` and a key of the checkpoint."""

import dataclasses
import math
from typing import Any


def setting(
    summary: str,
    *,
    low: float = 0,
    high: float = math.inf,
    choices: tuple[str, ...] = (),
    default: Any = dataclasses.MISSING,
) -> Any:
    """A setting added after a release needs a `default`, which is what that release's checkpoints get."""
    return dataclasses.field(default=default, metadata={"help": summary, "low": low, "high": high, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What all the models share."""

    epochs: int = setting("the most passes over the data", low=1)
    patience: int = setting("stop after this many epochs with no better validation; 0 never does")
    batch_size: int = setting("examples in a step, over all processes", low=1)
    learning_rate: float = setting("Adam's step size", high=1)
    schedule: str = setting("linear warms up, then falls to 0 at the last epoch", choices=("constant", "linear"))
    weight_decay: float = setting("decoupled weight decay", high=10)
    clip: float = setting("the largest gradient norm; 0 for no limit")
    averaging: float = setting("decay of the moving average of weights that is validated and kept; 0 for none", high=1)
    dropout: float = setting("the share of features to drop", high=0.99)
    hidden_size: int = setting("the model's width", low=1, high=8192)
    seed: int = setting("fixes the weights, the order of examples and dropout", high=2**32 - 1)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, rule, kind = getattr(self, field.name), field.metadata, field.type
            if type(value) is not kind and (type(value), kind) != (int, float):
                expected = f"of type {getattr(kind, '__name__', kind)}"
            elif isinstance(value, str):
                expected = "" if value in rule["choices"] else f"one of {rule['choices']}"
            elif not rule["low"] <= value <= rule["high"]:
                expected = f"at least {rule['low']}" + f" and at most {rule['high']}" * (rule["high"] < math.inf)
            else:
                expected = ""
            if expected:
                raise ValueError(f"{flag(field.name)} is {value!r}, but must be {expected}")
