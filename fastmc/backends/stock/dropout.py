"""The fused ReLU, dropout and residual sum as separate operators, with torch's own random mask."""

import torch.nn.functional as F
from torch import Tensor

from fastmc.backends.calls import Dropout


def dropout(call: Dropout) -> list[Tensor]:
    output = F.dropout(call.input.relu() if call.relu else call.input, call.dropout_p)
    return [output if call.residual is None else call.residual + output]
