"""`gate_scores`, one pass of the episodic memory's scores on a GPU. `nn.EpisodicMemory` checks the arguments."""

from torch import Tensor

from fastmc.backends.calls import GateScores
from fastmc.ops.fused import FusedOp

_OP = FusedOp("gate_scores", GateScores, lambda call: [(call.facts.shape[0], call.facts.shape[1])])


def gate_scores(call: GateScores) -> Tensor:
    return _OP(call, call.facts.shape[2])[0]
