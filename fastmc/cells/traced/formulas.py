"""Torch's elementwise operators, in the operations of the graph.

Each formula takes the graph's `apply` and then the operator's arguments, in the order of its schema. An argument is a
row or a number. The formulas also give torch's gradients at the corners, such as 0 for a ReLU at 0.
"""

import math
from collections.abc import Callable
from typing import Any

from fastmc.cells.traced.graph import Slice, Unfusable

Apply = Callable[..., Slice]


def _scaled(do: Apply, x: Any, factor: float) -> Any:
    return x if factor == 1 else do("multiply", x, factor) if isinstance(x, Slice) else x * factor


def _not(do: Apply, x: Slice) -> Slice:
    return do("equal", x, 0)


def is_true(do: Apply, x: Any) -> Any:
    return do("where", x, 1, 0) if isinstance(x, Slice) else bool(x)


def _clamp(do: Apply, x: Slice, low: Any = None, high: Any = None) -> Slice:
    """At a limit itself, the gradient goes to `x`."""
    x = x if low is None else do("where", do("less", x, low), low, x)
    return x if high is None else do("where", do("less", high, x), high, x)


def _hardtanh(do: Apply, x: Slice, low: float, high: float) -> Slice:
    return do("where", do("less_equal", x, low), low, do("where", do("less_equal", high, x), high, x))


def _hardsigmoid(do: Apply, x: Slice) -> Slice:
    return do("divide", _hardtanh(do, do("add", x, 3), 0, 6), 6)


def _softplus(do: Apply, x: Slice, beta: float = 1, threshold: float = 20) -> Slice:
    scaled = _scaled(do, x, beta)
    return do(
        "where", do("less", threshold, scaled), x, _scaled(do, do("logsigmoid", do("multiply", scaled, -1)), -1 / beta)
    )


def _elu(do: Apply, x: Slice, alpha: float, scale: float, input_scale: float) -> Slice:
    is_low = do("less_equal", x, 0)
    low = do("expm1", _scaled(do, do("where", is_low, x, 0), input_scale))
    return do("where", is_low, _scaled(do, low, alpha * scale), _scaled(do, x, scale))


def _gelu(do: Apply, x: Slice, approximate: str) -> Slice:
    if approximate == "tanh":
        inner = do("multiply", x, do("add", do("multiply", do("multiply", x, x), 0.044715), 1))
        curve = do("tanh", do("multiply", inner, math.sqrt(2 / math.pi)))
    else:
        curve = do("erf", do("multiply", x, math.sqrt(0.5)))
    return do("multiply", do("multiply", x, 0.5), do("add", curve, 1))


def _power(do: Apply, base: Any, exponent: Any) -> Slice:
    if not isinstance(base, Slice) and base > 0:
        return do("exp", do("multiply", exponent, math.log(base)))
    if isinstance(exponent, Slice) or 2 * exponent % 1 or not 0 < abs(exponent) <= 16:
        raise Unfusable("it calls pow with an exponent that is not a small multiple of a half")
    if exponent < 0:
        return do("divide", 1, _power(do, base, -exponent))
    if exponent % 1:
        return _power(do, do("sqrt", base), 2 * exponent)
    return base if exponent == 1 else do("multiply", base, _power(do, base, exponent - 1))


def _divide(do: Apply, a: Any, b: Any, rounding_mode: str | None = None) -> Slice:
    if rounding_mode is not None:
        raise Unfusable("it calls div with a rounding_mode")
    return do("divide", a, b)


def _round(do: Apply, x: Slice, decimals: int = 0) -> Slice:
    return do("divide", do("round", do("multiply", x, 10.0**decimals)), 10.0**decimals)


def _logaddexp(do: Apply, a: Slice, b: Slice) -> Slice:
    distance = do(
        "where", do("equal", a, b), 0, do("abs", do("subtract", a, b))
    )  # Equal infinities have no difference.
    return do("add", do("maximum", a, b), do("log1p", do("exp", do("multiply", distance, -1))))


def _nan_to_num(do: Apply, x: Slice, nan: Any, highest: Any, lowest: Any) -> Slice:
    largest = 3.4028234663852886e38
    x = do("where", do("equal", x, math.inf), largest if highest is None else highest, x)
    x = do("where", do("equal", x, -math.inf), -largest if lowest is None else lowest, x)
    return do("where", do("equal", x, x), x, nan or 0)


def _same(name: str) -> Callable[..., Slice]:
    return lambda do, *args: do(name, *args)


FORMULAS: dict[str, Callable[..., Slice]] = {
    **{name: _same(name) for name in ("abs", "floor", "sqrt", "exp", "expm1", "log", "log1p", "erf", "sin", "cos")},
    **{name: _same(name) for name in ("sigmoid", "tanh", "maximum", "minimum", "where")},
    "add": lambda do, a, b, alpha=1: do("add", a, _scaled(do, b, alpha)),
    "sub": lambda do, a, b, alpha=1: do("subtract", a, _scaled(do, b, alpha)),
    "rsub": lambda do, a, b, alpha=1: do("subtract", b, _scaled(do, a, alpha)),
    "mul": _same("multiply"),
    "div": _divide,
    "neg": lambda do, x: do("multiply", x, -1),
    "reciprocal": lambda do, x: do("divide", 1, x),
    "rsqrt": lambda do, x: do("divide", 1, do("sqrt", x)),
    "pow": _power,
    "exp2": lambda do, x: _power(do, 2, x),
    "log2": lambda do, x: do("divide", do("log", x), math.log(2)),
    "log10": lambda do, x: do("divide", do("log", x), math.log(10)),
    "logaddexp": _logaddexp,
    "ceil": lambda do, x: do("multiply", do("floor", do("multiply", x, -1)), -1),
    "round": _round,
    "addcmul": lambda do, a, b, c, value: do("add", a, _scaled(do, do("multiply", b, c), value)),
    "addcdiv": lambda do, a, b, c, value: do("add", a, _scaled(do, do("divide", b, c), value)),
    "lerp": lambda do, a, b, weight: do("add", a, do("multiply", weight, do("subtract", b, a))),
    **dict.fromkeys(["sign", "sgn"], lambda do, x: do("subtract", do("less", 0, x), do("less", x, 0))),
    **dict.fromkeys(["clamp", "clamp_min"], _clamp),
    "clamp_max": lambda do, x, high: _clamp(do, x, None, high),
    "masked_fill": lambda do, x, mask, value: do("where", mask, value, x),
    "nan_to_num": _nan_to_num,
    # Activations.
    "relu": _same("relu"),
    "threshold": lambda do, x, threshold, value: do("where", do("less_equal", x, threshold), value, x),
    **dict.fromkeys(
        ["leaky_relu", "_prelu_kernel"], lambda do, x, slope: do("where", do("less", 0, x), x, do("multiply", x, slope))
    ),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda do, x: do("multiply", x, _hardsigmoid(do, x)),
    "softshrink": lambda do, x, limit: do("subtract", x, _clamp(do, x, -limit, limit)),
    "elu": _elu,
    "celu": lambda do, x, alpha: _elu(do, x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda do, x: do("multiply", x, do("sigmoid", x)),
    "mish": lambda do, x: do("multiply", x, do("tanh", _softplus(do, x))),
    "softplus": _softplus,
    "log_sigmoid_forward": _same("logsigmoid"),
}

# These give 0 or 1.
TESTS: dict[str, Callable[..., Slice]] = {
    "lt": _same("less"),
    "le": _same("less_equal"),
    "eq": _same("equal"),
    "gt": lambda do, a, b: do("less", b, a),
    "ge": lambda do, a, b: do("less_equal", b, a),
    "ne": lambda do, a, b: _not(do, do("equal", a, b)),
    "isnan": lambda do, x: _not(do, do("equal", x, x)),
    "isinf": lambda do, x: do("equal", do("abs", x), math.inf),
    **dict.fromkeys(["logical_not", "bitwise_not"], _not),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda do, a, b: do("where", a, is_true(do, b), 0)),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda do, a, b: do("where", a, 1, is_true(do, b))),
    **dict.fromkeys(
        ["logical_xor", "bitwise_xor"], lambda do, a, b: _not(do, do("equal", is_true(do, a), is_true(do, b)))
    ),
}
