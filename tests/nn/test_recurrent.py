import inspect
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import fastmc
from fastmc.runtime import choosing
from tests.nn.comparing import assert_close, assert_same_results, assert_trained_fused, needs_gpu, results, twins
from tests.ops.checking import holes

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
each_kind = pytest.mark.parametrize("kind", ["GRU", "LSTM"])
DEEP = {"num_layers": 2, "bidirectional": True}
LENGTHS = torch.tensor([3, 6, 1, 5])


def pair(kind, **options):
    return twins(getattr(fastmc.nn, kind), getattr(torch.nn, kind), 5, 7, **options)


def state_for(module, *batch):
    count = module.num_layers * (1 + module.bidirectional)
    h, c = (torch.randn(count, *batch, size).to(module.weight_hh_l0) for size in (module.proj_size or 7, 7))
    return (h, c) if module.mode == "LSTM" else h


def sample_by_sample(module, x, hx, mask):
    """The expected result of `mask`: run a batch-first torch module on each sample's kept steps."""
    outputs, finals = [], []
    for index, kept in enumerate(mask):
        state = tree_map(lambda s, index=index: s[:, index].contiguous(), hx)
        output = x.new_zeros(x.shape[1], (module.proj_size or 7) * (1 + module.bidirectional))
        if kept.any():
            output[kept], state = module(x[index, kept], state)
        outputs.append(output)
        finals.append(state)
    return torch.stack(outputs), tree_map(lambda *parts: torch.stack(parts, 1), *finals)


@each_kind
@pytest.mark.parametrize("options", [{}, {"bias": False, "batch_first": True}, DEEP])
def test_padded_unbatched_and_packed_inputs_match_torch(launches, kind, options):
    ours, theirs = pair(kind, **options)
    x = torch.randn(4, 6, 5)
    padded = x if ours.batch_first else x.transpose(0, 1)
    unsorted = pack_padded_sequence(x, LENGTHS, batch_first=True, enforce_sorted=False)
    in_order = pack_padded_sequence(x, [6, 4, 4, 1], batch_first=True)
    for input, batch in ((padded, (4,)), (x[0], ()), (unsorted, (4,)), (in_order, (4,))):
        assert_same_results(ours, theirs, input)
        assert_same_results(ours, theirs, input, state_for(ours, *batch))
    assert_trained_fused(launches, "recurrent", 8 * ours.num_layers)


@each_kind
def test_same_seed_gives_torch_s_state_dict(kind):
    made = []
    for namespace in (fastmc.nn, torch.nn):
        torch.manual_seed(0)
        made.append(getattr(namespace, kind)(5, 7, 2, True, True, 0.5, True))
    assert repr(made[0]) == repr(made[1])
    assert list(made[0].state_dict()) == list(made[1].state_dict())
    torch.testing.assert_close(made[0].state_dict(), made[1].state_dict(), rtol=0, atol=0)
    assert list(inspect.signature(made[0].forward).parameters) == ["input", "hx", "mask", "reset"]


@each_kind
@pytest.mark.parametrize("batch_first", [False, True])
def test_lengths_replace_packing(launches, kind, batch_first):
    def packed(module, x):
        output, state = module(pack_padded_sequence(x, LENGTHS, batch_first, enforce_sorted=False))
        return pad_packed_sequence(output, batch_first)[0], state

    ours, theirs = pair(kind, batch_first=batch_first, **DEEP)
    x = torch.randn((4, 6, 5) if batch_first else (6, 4, 5))
    assert_close(results(ours, x, mask=LENGTHS), results(theirs, x, call=packed))
    assert_trained_fused(launches, "recurrent", 2)


@each_kind
def test_mask_with_gaps_skips_steps_whatever_they_hold(launches, kind):
    ours, theirs = pair(kind, batch_first=True, **DEEP)
    mask, hx = holes(4, 6), state_for(ours, 4)
    x = torch.randn(4, 6, 5).masked_fill(~mask[..., None], torch.nan)
    assert_close(results(ours, x, hx, mask=mask), results(theirs, x, hx, mask, call=sample_by_sample))
    assert_trained_fused(launches, "recurrent", 2)


def piece_by_piece(module, x, hx, mask, reset):
    """The expected result of `reset`: run a batch-first torch module of one layer on each piece separately."""
    outputs, finals = [], []
    for index, kept in enumerate(mask):
        start, flags = tree_map(lambda s, index=index: s[:, index], hx), reset[index, kept].tolist()
        pieces = x[index, kept].tensor_split([t for t, flag in enumerate(flags) if flag and t]) if flags else []
        output, results = x.new_zeros(x.shape[1], 14), []
        for place, piece in enumerate(pieces):
            uses_hx = torch.tensor([[place == 0 and not flags[0]], [place == len(pieces) - 1]], device=x.device)
            results.append(module(piece, tree_map(lambda s, uses_hx=uses_hx: s * uses_hx, start)))
        if results:
            output[kept] = torch.cat([states for states, _ in results])
            start = tree_map(lambda last, first: torch.stack([last[0], first[1]]), results[-1][1], results[0][1])
        outputs.append(output)
        finals.append(start)
    return torch.stack(outputs), tree_map(lambda *parts: torch.stack(parts, 1), *finals)


@each_kind
@pytest.mark.parametrize("backend", ["cpu", "torch", "reference"])
def test_resets_run_the_pieces_separately(kind, backend):
    ours, theirs = pair(kind, batch_first=True, bidirectional=True)
    x, hx, mask, reset = torch.randn(8, 6, 5), state_for(ours, 8), holes(8, 6), torch.rand(8, 6) < 0.35
    with fastmc.use_backend(backend):
        got = results(ours, x, hx, mask=mask, reset=reset)
    assert_close(got, results(theirs, x, hx, mask, reset, call=piece_by_piece))


@each_kind
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_resets_in_a_deep_time_major_or_unbatched_module(kind, backend):
    module, x, reset = pair(kind, **DEEP)[0], torch.randn(6, 4, 5), torch.randint(3, (4, 6)) // 2
    for args, flags in (((x, state_for(module, 4)), reset), ((x[:, 0],), reset[0])):
        with fastmc.use_backend("reference"):
            expected = results(module, *args, reset=flags)
        with fastmc.use_backend(backend):
            assert_close(results(module, *args, reset=flags), expected)


def test_bad_reset_names_its_cause():
    module, x = fastmc.nn.GRU(5, 7), torch.randn(6, 4, 5)
    for error, message, input, reset in [
        (ValueError, r"reset has shape \(6, 4\).*\(4, 6\)", x, holes(6, 4)),
        (ValueError, r"reset has shape \(4,\)", x, LENGTHS),
        (TypeError, "reset has dtype torch.float32", x, torch.ones(4, 6)),
        (ValueError, "reset came with a PackedSequence", pack_padded_sequence(x, [6, 4, 4, 1]), holes(4, 6)),
    ]:
        with pytest.raises(error, match=message):
            module(input, reset=reset)


@each_kind
def test_all_layers_go_in_one_native_call(kind):
    module, launcher = pair(kind, num_layers=3)[0], fastmc.backends.launcher("cpu", "recurrent")
    with mock.patch.multiple(
        launcher, forward=mock.Mock(wraps=launcher.forward), backward=mock.Mock(wraps=launcher.backward)
    ):
        results(module, torch.randn(1, 2, 5))
        assert (launcher.forward.call_count, launcher.backward.call_count) == (1, 1)


@each_kind
@pytest.mark.parametrize("packed", [False, True])
def test_second_derivatives_and_batched_gradients_of_a_stack(kind, packed):
    def derivatives(module):
        def run(x):
            return module(pack_padded_sequence(x, [3, 1]))[0].data if packed else module(x)[0]

        loss = run(x).sin().sum()
        gradient = torch.autograd.grad(loss, x, create_graph=True)[0]
        second_order = torch.autograd.grad(gradient.square().sum(), [x, *module.parameters()])
        return second_order, None if packed else torch.autograd.functional.jacobian(run, x, vectorize=True)

    (ours, theirs), x = pair(kind, **DEEP), torch.randn(3, 2, 5, requires_grad=True)
    assert_close(derivatives(ours), derivatives(theirs))


class Watching(fastmc.private.DispatchMode):
    """A dispatch mode that changes nothing, but sends calls through the registered ops."""

    def __torch_dispatch__(self, function, types, args=(), options=None):
        return function(*args, **(options or {}))


@each_kind
def test_packed_input_with_dropout_or_under_a_dispatch_mode(kind):
    ours, theirs = pair(kind, dropout=1.0, **DEEP)
    packed = pack_padded_sequence(torch.randn(6, 4, 5), LENGTHS, enforce_sorted=False)
    assert_same_results(ours, theirs, packed, state_for(ours, 4))
    with Watching():
        got = results(ours, packed)
    assert_close(got, results(theirs, packed))


@pytest.mark.parametrize("sizes", [[2, 2], [2, 3, 1], [3, 3, 1], [7, -1]], ids=str)
def test_batch_sizes_that_do_not_describe_the_rows_are_refused(sizes):
    with pytest.raises(ValueError, match="has 6 rows, but batch_sizes must"):
        fastmc.nn.GRU(5, 7)(PackedSequence(torch.randn(6, 5), torch.tensor(sizes)))


def test_unbatched_mask_is_flags_or_one_length():
    ours, theirs = pair("GRU")
    x = torch.randn(6, 5)
    for mask in (torch.arange(6) < 4, (torch.arange(6) < 4).long(), torch.tensor(4)):
        assert_close(ours(x, mask=mask)[1], theirs(x[:4])[1])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"proj_size": 3}),
        ("GRU", {}),
        ("LSTM", {}),
        pytest.param("GRU", {"device": "cuda"}, marks=needs_gpu),
        pytest.param("LSTM", {"device": "cuda"}, marks=needs_gpu),
    ],
)
def test_handover_to_torch_gives_the_same_results(launches, monkeypatch, kind, options):
    monkeypatch.setattr(choosing.request, "name", "torch")
    ours, theirs = pair(kind, batch_first=True, dtype=torch.float64, **DEEP, **options)
    x, hx = torch.randn(4, 6, 5).to(ours.weight_hh_l0), state_for(ours, 4)
    assert_same_results(ours, theirs, x, hx)
    assert_same_results(ours, theirs, x[0])
    assert_same_results(ours, theirs, pack_padded_sequence(x, LENGTHS, True, enforce_sorted=False), hx)
    gaps, leading = holes(4, 6).to(x.device), (torch.arange(6) < LENGTHS[:, None]).to(x.device)
    for mask, flags in ((gaps, gaps), (LENGTHS, leading)):
        spoiled = x.masked_fill(~flags[..., None], torch.nan)
        assert_close(results(ours, spoiled, hx, mask=mask), results(theirs, spoiled, hx, flags, call=sample_by_sample))
    assert not launches


@each_kind
def test_torch_takes_a_masked_time_major_batch_in_one_gather_and_one_scatter(kind):
    module, x, mask = pair(kind, **DEEP)[0], torch.randn(6, 4, 5), holes(4, 6)
    expected = results(module, x, mask=mask)
    with fastmc.use_backend("torch"):
        assert_close(results(module, x, mask=mask), expected)
        with torch.profiler.profile() as profile:
            module(x, mask=mask)
    names = [event.name for event in profile.events()]
    final_states = 2 if kind == "LSTM" else 1
    assert (names.count("aten::index_select"), names.count("aten::index_copy_")) == (1 + final_states, 1)
    assert names.count(f"aten::{kind.lower()}") == 1


@pytest.mark.parametrize("proj_size", [0, 3])
@pytest.mark.parametrize(("batch", "steps"), [(0, 6), (4, 0), (0, 0)])
def test_empty_input_returns_the_initial_state(proj_size, batch, steps):
    module = fastmc.nn.LSTM(5, 7, batch_first=True, proj_size=proj_size, **DEEP)
    hx = state_for(module, batch)
    for mask in (None, torch.zeros(batch, dtype=torch.int64)):
        output, state = module(torch.randn(batch, steps, 5), hx, mask=mask)
        assert output.shape == (batch, steps, 2 * (proj_size or 7))
        assert_close(state, hx)


@each_kind
def test_dropout_falls_between_layers_in_training_alone(kind):
    ours, theirs = pair(kind, num_layers=3, dropout=1.0)
    x = torch.randn(6, 4, 5)
    assert_same_results(ours, theirs, x)
    assert_same_results(ours.eval(), theirs.eval(), x)
    assert not torch.allclose(ours(x)[0], ours.train()(x)[0])


@each_kind
def test_output_can_be_viewed_and_changed_in_place_like_torch_s(launches, kind):
    def call(module, x):
        return module(x.transpose(0, 1))[0].view(24, 7).relu_()

    ours, theirs = pair(kind)
    with torch.backends.mkldnn.flags(enabled=False):
        assert_same_results(ours, theirs, torch.randn(4, 6, 5), call=call)
    assert_trained_fused(launches, "recurrent")


@each_kind
def test_autocast_gives_torch_s_dtypes(kind):
    ours, theirs = pair(kind)
    packed = pack_padded_sequence(torch.randn(6, 4, 5), [6, 4, 4, 1])
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ours(packed), theirs(packed), rtol=0, atol=8 * torch.finfo(torch.bfloat16).eps)
        dtypes = {y.dtype for y in tree_leaves(ours(torch.randn(6, 4, 5)))}
    assert dtypes == {torch.bfloat16 if kind == "LSTM" else torch.float32}


def test_pruned_weights_are_read_at_each_call():
    ours, theirs = pair("GRU")
    for module in (ours, theirs):
        prune.l1_unstructured(module, "weight_hh_l0", 0.5)
    assert_same_results(ours, theirs, torch.randn(6, 4, 5))


@each_kind
def test_compiles_to_one_graph_and_exports(launches, kind):
    module = pair(kind, batch_first=True, **DEEP)[0]
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps in (6, 9):
        x = torch.randn(4, steps, 5)
        assert_same_results(compiled, module, x, mask=LENGTHS)
    assert_trained_fused(launches, "recurrent", 8)
    exported = torch.export.export(module, (x,), {"mask": LENGTHS}).module()
    assert_close(exported(x, mask=LENGTHS), module(x, mask=LENGTHS))


@pytest.mark.parametrize("proj_size", [0, 3])
def test_bad_input_names_its_cause(proj_size):
    module, x = fastmc.nn.LSTM(5, 7, proj_size=proj_size), torch.randn(6, 4, 5)
    for error, message, args, mask in [
        (ValueError, r"input has shape \(6, 4, 4\).*input_size 5", (x[..., :4],), None),
        (ValueError, "2 or 3 dimensions", (x[None],), None),
        (TypeError, "input is a list", ([x],), None),
        (TypeError, "dtype", (x.double(),), None),
        (TypeError, "pair of tensors", (x, torch.zeros(2, 4, 7)), None),
        (ValueError, r"hx\[0\] has shape \(1, 3,", (x, state_for(module, 3)), None),
        (ValueError, r"mask has shape \(6, 4\).*\(4, 6\)", (x,), holes(6, 4)),
        (TypeError, "mask has dtype torch.float32", (x,), torch.ones(4, 6)),
        (ValueError, "length", (x,), LENGTHS + 1),
        (ValueError, "PackedSequence", (pack_padded_sequence(x, [6, 4, 4, 1]),), LENGTHS),
    ]:
        with pytest.raises(error, match=message):
            module(*args, mask=mask)
