"""Which calls the CUDA kernels can serve, and the small calls that stand for them in a trial."""

from fastmc.backends.calls import MaskedAttention, VarlenAttn
from fastmc.backends.cuda import runtime
from fastmc.backends.interface import Sizes

MAX_WIDTH = 256
# csrc/cuda/attention.cpp chooses among the kernels by these limits.
_FEW_QUERIES, _MORE_QUERIES = 4, 16  # the most for `decode`, without and with split keys
_MIN_KEYS_PER_SPLIT = 256
_MIN_TALL_LENGTH, _TALL_ROWS, _TALL_WIDTHS = 512, 128, range(33, 129)
_BLOCKS_PER_MULTIPROCESSOR = 2


def why_too_wide(call: MaskedAttention | VarlenAttn) -> str | None:
    """Return the reason why the kernels cannot serve this call, or None if they can."""
    if call.query.shape[-1] > MAX_WIDTH or call.value.shape[-1] > MAX_WIDTH:
        op = "varlen_attn" if isinstance(call, VarlenAttn) else "masked_attention"
        return f"the GPU kernels of {op} take widths up to {MAX_WIDTH}"
    return None


def trial_sizes(call: MaskedAttention | VarlenAttn, sizes: Sizes) -> tuple[Sizes, ...]:
    queries = _FEW_QUERIES if sizes.length <= _FEW_QUERIES else _MORE_QUERIES if sizes.length <= _MORE_QUERIES else 70
    # One chunk of keys, several, and enough for `decode` to split them.
    keys = 30 if sizes.other_length <= 32 else 150 if sizes.other_length <= _MIN_KEYS_PER_SPLIT else 300
    regular, tall_batch = Sizes(4, queries, keys), _tall_batch(call, sizes)
    if not tall_batch:
        return (regular,)
    if isinstance(call, VarlenAttn):  # Its mean length counts, and a trial's samples are half full on average.
        return regular, Sizes(max(tall_batch // 2, 4), 3 * _MIN_TALL_LENGTH, 3 * _MIN_TALL_LENGTH)
    return regular, Sizes(tall_batch, _MIN_TALL_LENGTH, _MIN_TALL_LENGTH)


def _tall_batch(call: MaskedAttention | VarlenAttn, sizes: Sizes) -> int:
    """The smallest batch of the shortest samples that reaches each tall kernel that this call may reach, or 0."""
    if min(sizes.length, sizes.other_length) < _MIN_TALL_LENGTH or call.query.itemsize != 2:
        return 0
    device = runtime.probe(runtime.index_of(call.query.device))
    if device.architecture < 80 or max(call.query.shape[-1], call.value.shape[-1]) not in _TALL_WIDTHS:
        return 0
    blocks: int = _BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors
    batches = [
        -(-blocks * _TALL_ROWS // (heads * _MIN_TALL_LENGTH))
        for heads, length in ((call.query.shape[1], sizes.length), (call.key.shape[1], sizes.other_length))
        if sizes.batch * heads * -(-length // _TALL_ROWS) >= blocks
    ]
    return max(batches, default=0)
