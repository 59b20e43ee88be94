"""What people write in a cell. Each function maps two rows [B,12] and the tensors of `constants` to a row [B,12]."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

WIDTH = 12


def constants(batch):
    shapes = {
        "w": (12, 12),
        "wide": (12, 24),
        "heads": (3, 4, 4),
        "v": (12,),
        "b": (12,),
        "s": (),
        "own": (batch, 12),
        "each": (batch, 1),
    }
    return {name: torch.randn(shape) / 2 for name, shape in shapes.items()}


def named(values):
    return SimpleNamespace(**values)


def in_place(a, b, c):
    out = a + b
    out[:, 6:].mul_(2).add_(b[:, :6])
    out[:, :6].sigmoid_()
    return out


def assigned(a, b, c):
    out = torch.zeros_like(a)
    out[:, 2:5], out[:, 7] = b[:, :3], a[:, 0]
    out[:, 9:] = c.v[:3]
    return out


def accumulated(a, b, c):
    total = torch.zeros(len(a), WIDTH, dtype=a.dtype)
    total += a
    total -= b * 2
    return total


def by_head(x):
    return x.reshape(len(x), 3, 4)


UNARY = [
    *(
        torch.sigmoid,
        torch.tanh,
        torch.sin,
        torch.cos,
        torch.erf,
        torch.exp,
        torch.expm1,
        torch.exp2,
        torch.abs,
        torch.neg,
    ),
    *(
        torch.square,
        F.relu,
        F.relu6,
        F.leaky_relu,
        F.elu,
        F.selu,
        F.celu,
        F.gelu,
        F.silu,
        F.mish,
        F.softplus,
        F.softsign,
    ),
    *(F.logsigmoid, F.hardtanh, F.hardsigmoid, F.hardswish, F.softshrink, F.tanhshrink, torch.nan_to_num, F.normalize),
]
POSITIVE = [torch.log, torch.log1p, torch.log2, torch.log10, torch.sqrt, torch.rsqrt, torch.reciprocal]
SMOOTH = {
    **{function.__name__: lambda a, b, c, f=function: f(a + b) for function in UNARY},
    **{function.__name__: lambda a, b, c, f=function: f(a * a + 0.5) + b for function in POSITIVE},
    "gelu by tanh": lambda a, b, c: F.gelu(a * b, approximate="tanh"),
    "softplus with beta": lambda a, b, c: F.softplus(a * 3 + b, 2, 3),
    "prelu": lambda a, b, c: F.prelu(a + b, c.v),
    "glu": lambda a, b, c: F.glu(torch.cat([a, b], 1)),
    "powers": lambda a, b, c: a**3 + (b * b + 1) ** -1.5 + 2**a,
    "alpha": lambda a, b, c: torch.add(a, b, alpha=2).sub(b, alpha=3) * (1 - a),
    "quotient": lambda a, b, c: a / (b.abs() + 1) / 3,
    "addcmul": lambda a, b, c: torch.addcmul(a, a, b, value=0.5).addcdiv(a, b * b + 1),
    "lerp": lambda a, b, c: a.lerp(b, 0.3).lerp(c.v, b.sigmoid()),
    "extremes": lambda a, b, c: torch.maximum(a, b) + torch.min(a, c.v),
    "clamps": lambda a, b, c: a.clamp(-0.5, 0.4) + b.clamp(min=c.v) + b.clamp_max(0.1),
    "logaddexp": lambda a, b, c: torch.logaddexp(a, b),
    "constants": lambda a, b, c: a * c.s + b * c.each + c.own * c.v.exp() + c.b[None],
    "linear": lambda a, b, c: F.linear(a, c.w, c.b) + b @ c.w,
    "joined product": lambda a, b, c: F.linear(torch.cat([a, b], 1), c.wide),
    "product with constants": lambda a, b, c: F.linear(torch.cat([c.own[:, :6], b, a[:, 6:]], 1), c.wide),
    "dependent products": lambda a, b, c: ((a @ c.w).tanh() * b) @ (c.w * c.v).T,
    "weight on the left": lambda a, b, c: (c.w @ (a + b).T).T,
    "addmm": lambda a, b, c: torch.addmm(a, b, c.w, beta=0.5, alpha=2),
    "vector product": lambda a, b, c: a * (b @ c.v)[:, None],
    "shared by heads": lambda a, b, c: (by_head(a + b) @ c.heads[0]).flatten(1),
    "block diagonal": lambda a, b, c: torch.einsum("bhi,hio->bho", by_head(a + b), c.heads).flatten(1),
    "outer product": lambda a, b, c: (a[:, :3, None] @ b[:, None, :4]).flatten(1),
    "product of rows": lambda a, b, c: (by_head(a) @ by_head(b).mT @ by_head(b)).flatten(1) / 4,
    "layer norm": lambda a, b, c: F.layer_norm(a + b + c.own, [12], c.v, c.b),
    "rms norm": lambda a, b, c: F.rms_norm(a + b, [12], c.v, 1e-2),
    "group norm": lambda a, b, c: F.group_norm(a + b, 2, c.v, c.b, 0.1),
    "batch norm": lambda a, b, c: F.batch_norm(a + b, c.b.detach(), c.v.detach().exp(), c.v, c.b),
    "softmax": lambda a, b, c: a.softmax(1) + by_head(b).softmax(1).flatten(1) + by_head(b).log_softmax(-1).flatten(1),
    "sums": lambda a, b, c: a * b.mean(1, keepdim=True) + by_head(b).sum(1).repeat(1, 3) + a.logsumexp(-1)[:, None],
    "spread": lambda a, b, c: (
        a * b.var(1, keepdim=True) + (a + c.v).std(1, correction=0)[:, None] + torch.var_mean(b, 1)[1][:, None]
    ),
    "norms": lambda a, b, c: a * b.norm(dim=1, keepdim=True) + a.norm(1, 1, True) / 9,
    "largest": lambda a, b, c: (
        a * b.amax(1, True) - b.relu().min(1, True).values + a.max(1).values[:, None] * b.amin(1, True)
    ),
    "cumsum": lambda a, b, c: a.softmax(1).cumsum(1) + by_head(b).cumsum(2).flatten(1),
    "slices": lambda a, b, c: torch.cat([b[:, 7:], a[:, ::2], a[:, :1]], 1),
    "interleaved": lambda a, b, c: torch.stack([a, b], 2).flatten(1).sin()[:, 5:17],
    "transposed": lambda a, b, c: by_head(a).mT.flatten(1) + b.flip(1).roll(2, 1),
    "repeated": lambda a, b, c: a[:, :4].repeat_interleave(3, 1) * b.unbind(1)[3].unsqueeze(1),
    "padded": lambda a, b, c: F.pad(a[:, :9], (1, 2), value=0.5) * b,
    "a leading dimension": lambda a, b, c: torch.stack([a, b]).tanh().sum(0) + a.unsqueeze(0).sin()[0],
    "detached": lambda a, b, c: a * b.detach() + b.data,
    "filled": lambda a, b, c: a * torch.full_like(b, 0.3) + b.new_ones(len(b), 1) * b,
    "in place": in_place,
    "assigned": assigned,
    "accumulated": accumulated,
}
# A rounding error can flip these, so they are not composed at random.
JUMPING = {
    "comparisons": lambda a, b, c: torch.where((a > b) & ~(a <= 0.1) | (b >= c.v) ^ (a != 0), a, b * (a < 0)),
    "masked_fill": lambda a, b, c: b.masked_fill((a > 0).logical_or(b == 0), 0.25) + (a > 0.5).to(a.dtype),
    "rounding": lambda a, b, c: (a.round() + a.floor() + a.ceil() + a.sign()) / 9 + b,
    "threshold": lambda a, b, c: F.threshold(a, 0.1, -1) * b,
}


def composed_cell(plan, results):
    """Each step of `plan` names an operation and two earlier rows. `results` indexes the rows of the next state."""

    def cell(inputs, state, values):
        rows = [*inputs, *state]
        for name, a, b in plan:
            rows.append(SMOOTH[name](rows[a], rows[b], named(values)).tanh())
        return tuple(rows[index] for index in results)

    return cell
