"""`PatchReport`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` did. Keys are names from `model.named_modules()`, so the model's own is "".

    Attributes:
        swapped: the family of each module that was swapped.
        left: the reason for each module that resembles a known one but was left alone.
        unsupported: the reason for each recurrent layer that has no kernel.
        notes: what else there is to know about a module, such as why it cannot skip its padding.
        speedups: with an example, the time before the swap over the time after it, whether or not the swap was kept.
            A module that was swapped as a part of a larger one has that one's ratio.
        shares: with an example, the part of its time that each module now takes, if it was timed by itself.
        step_seconds: with an example, the time of one run of it before `patch` and after.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    speedups: dict[str, float] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    step_seconds: tuple[float, float] | None = None

    def __repr__(self) -> str:
        counts = f"{len(self.swapped)} swapped, {len(self.left)} left alone"
        lines = [f"fastmc.patch: {counts}" + (f", {len(self.unsupported)} unsupported" if self.unsupported else "")]
        for outcome, entries in (("swapped", self.swapped), ("left", self.left)):
            lines += [_line(outcome, name, text + self._figures(name)) for name, text in entries.items()]
        for outcome, entries in (("unsupported", self.unsupported), ("note", self.notes)):
            lines += [_line(outcome, name, text) for name, text in entries.items()]
        if self.step_seconds is not None:
            before, after = self.step_seconds
            lines.append(
                f"  the step took {before * 1e3:.2f} ms and now takes {after * 1e3:.2f} ms ({before / after:.2f}x)"
            )
        return "\n".join(lines)

    def _figures(self, name: str) -> str:
        if name in self.shares:
            return f" ({self.speedups[name]:.2f}x, {self.shares[name]:.0%} of the step)"
        return f" ({self.speedups[name]:.2f}x with the module around it)" if name in self.speedups else ""


def _line(outcome: str, name: str, text: str) -> str:
    return f"  {outcome:7} {name or '(the model)'}: {text}"
