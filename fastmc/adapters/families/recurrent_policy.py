"""The adapter for sb3-contrib's recurrent policies.

Their `_process_sequence` calls the LSTM once for each step whenever an episode starts anywhere in the batch, so that it
can clear the state in between. With `reset`, that is one call.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from fastmc import nn, private, tracing, user_code
from fastmc.adapters.adapter import Adapter, Arguments
from fastmc.adapters.probe.inputs import BATCH, ProbeInputs
from fastmc.adapters.probe.probe import isolated
from fastmc.runtime.comparing import worst_error

_METHOD = "_process_sequence"
State = tuple[Tensor, Tensor]


def _in_one_call(features: Tensor, state: State, starts: Tensor, lstm: nn.LSTM) -> tuple[Tensor, State]:
    """`features` [B*T,I] and `starts` [B*T] hold one sequence after another, and so does the output."""
    batch = state[0].shape[1]
    steps = features.reshape(batch, -1, lstm.input_size).transpose(0, 1)
    output, state = lstm(steps, state, reset=starts.reshape(batch, -1))
    return output.transpose(0, 1).flatten(0, 1), state


def _is_plain(lstm: Any) -> bool:
    """Whether nothing can tell that `lstm` is called once and not at each step."""
    if not isinstance(lstm, nn.LSTM) or lstm.batch_first or lstm.bidirectional or is_parametrized(lstm):
        return False
    return not user_code.skipped_code(lstm, torch.nn.LSTM, private.RNN_WEIGHT_METHODS)


def _agrees(method: Any) -> bool:
    with isolated(cpu := torch.device("cpu")):
        probe, lstm = ProbeInputs(cpu, torch.float64, 9, 1.0), nn.LSTM(4, 5, 2, dtype=torch.float64)
        features, state = probe.values(BATCH * probe.steps, 4), (probe.values(2, BATCH, 5), probe.values(2, BATCH, 5))
        starts, results = ~probe.mask(probe.steps).flatten(), []
        for run, flags in (method, starts.double()), (_in_one_call, starts):
            outputs = private.tree_leaves(run(features, state, flags, lstm))
            loss = torch.stack([y.sin().sum() for y in outputs]).sum()
            results.append([*outputs, *torch.autograd.grad(loss, [features, *state, *lstm.parameters()])])
        return [x.shape for x in results[0]] == [x.shape for x in results[1]] and worst_error(*results).relative < 1e-9


class _RecurrentPolicy(Adapter):
    name = "sb3-contrib recurrent policy"
    is_probed = False  # `obstacle` compares the one method that the swap replaces.

    def recognises(self, module: Any) -> bool:
        return hasattr(type(module), _METHOD) and isinstance(getattr(module, "lstm_actor", None), torch.nn.LSTM)

    def obstacle(self, module: Any) -> str | None:
        if not isinstance(inspect.getattr_static(module, _METHOD), staticmethod) or not _agrees(
            getattr(module, _METHOD)
        ):
            return f"its {_METHOD} does something other than reset the LSTM at the start of an episode"
        return None

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        return iter(())

    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        approved = getattr(original, _METHOD)

        def process(features: Tensor, lstm_states: State, episode_starts: Tensor, lstm: Any) -> Any:
            method = getattr(original, _METHOD)
            if method is approved and _is_plain(lstm) and tracing.can_read_values(episode_starts):
                starts = episode_starts.bool()
                if episode_starts.equal(starts):  # Any value but 0 and 1 would scale the state.
                    return _in_one_call(features, lstm_states, starts, lstm)
            return method(features, lstm_states, episode_starts, lstm)

        return (original,), {_METHOD: staticmethod(process)}


ADAPTERS = (_RecurrentPolicy(),)
