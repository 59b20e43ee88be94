"""The report that `patch` returns, and how it is printed."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What a call of `patch` did. Printing it gives a line for each module.

    The keys of its dictionaries are names from `model.named_modules()`, so the key for the model itself is `""`.

    Attributes:
        swapped: For each module that was swapped, the name of its family, such as `"torch.nn.GRU"`.
        left: For each module that resembles a known family but was left alone, the reason.
        unsupported: For each recurrent layer or cell that has no kernel, the reason.
        notes: Anything else worth knowing about a module, such as why it cannot skip its padding.
        speedups: With an `example`, each timed module's time before its swap divided by its time after, even if the
            swap was then rejected. A module that was swapped as part of a larger one has the larger one's ratio.
        shares: With an `example`, the fraction of the example's time that each module now takes. Only the modules
            that were timed by themselves are listed.
        step_seconds: With an `example`, the seconds that one run of it took before `patch` and after. It is None
            without an `example`, or if there was nothing to swap.
        doubt: With an `example`, why its timings should not be trusted, if the machine was busy or noisy.

    Example:
        >>> import torch
        >>> import fastmc
        >>> model = torch.nn.ModuleDict({"first": torch.nn.GRU(4, 8), "second": torch.nn.GRU(8, 8)})
        >>> report = fastmc.patch(model, exclude="second")
        >>> report.swapped
        {'first': 'torch.nn.GRU'}
        >>> report.left
        {'second': 'it is excluded'}
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    speedups: dict[str, float] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    step_seconds: tuple[float, float] | None = None
    doubt: str | None = None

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
        if self.doubt:
            lines.append(f"  these timings are unreliable, since {self.doubt}: measure again on a quiet one")
        return "\n".join(lines)

    def _figures(self, name: str) -> str:
        """The measurements to print after a module's line, if there are any."""
        if name in self.shares:
            return f" ({self.speedups[name]:.2f}x, {self.shares[name]:.0%} of the step)"
        return f" ({self.speedups[name]:.2f}x with the module around it)" if name in self.speedups else ""


def _line(outcome: str, name: str, text: str) -> str:
    return f"  {outcome:7} {name or '(the model)'}: {text}"
