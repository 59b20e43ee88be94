"""`PatchReport`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` did. Keys are names from `model.named_modules()`, so the model's own is "".

    Attributes:
        swapped: the family of each module that was swapped.
        left: the reason for each module that resembles a known one but was left alone.
        notes: what else there is to know about a module, such as why it cannot skip its padding.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"fastmc.patch: {len(self.swapped)} swapped, {len(self.left)} left alone"]
        for outcome, entries in (("swapped", self.swapped), ("left", self.left), ("note", self.notes)):
            lines += [f"  {outcome:7} {name or '(the model)'}: {text}" for name, text in entries.items()]
        return "\n".join(lines)
