"""Creates parameters from the `device` and `dtype` arguments that every module takes, as torch's modules do."""

import torch

Device = torch.device | str | int | None


def empty_parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
