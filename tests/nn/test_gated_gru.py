import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import fastmc
from tests.nn.comparing import assert_close, assert_trained_fused, results, twins

LENGTHS = torch.tensor([3, 6, 1, 3])


def pack(x, lengths=LENGTHS):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


@pytest.mark.parametrize("bias", [False, True])
def test_with_gates_of_one_it_equals_torch_s_gru_cell(launches, bias):
    def stepped(cell, x):
        h = None
        for step in x.unbind(1):
            h = cell(step, h)
        return h

    ours, cell = twins(fastmc.nn.GatedGRU, torch.nn.GRUCell, 5, 7, bias)
    x = torch.randn(4, 6, 5)
    assert_close(results(ours, x, call=lambda module, x: module(x, torch.ones(4, 6))), results(cell, x, call=stepped))
    assert_trained_fused(launches, "gated_gru")


@pytest.mark.op("gated_gru")
@pytest.mark.parametrize("mode", ["dmn", "agru", "augru"])
def test_packed_input_equals_lengths(target, mode):
    def packed(module, x, gate, h0):
        states, last = module(pack(x), pack(gate), h0=h0, return_states=True)
        assert_close(module(pack(x), pack(gate), h0=h0), last)
        return pad_packed_sequence(states, batch_first=True)[0], last

    module = fastmc.nn.GatedGRU(5, 7, mode=mode, device=target.device)
    x, gate, h0 = (torch.rand(shape, device=target.device) for shape in ((4, 6, 5), (4, 6), (4, 7)))
    expected = results(module, x, gate, mask=LENGTHS, h0=h0, return_states=True)
    assert_close(results(module, x, gate, h0, call=packed), expected)
    assert module.weight_hh.shape == (14 if mode == "agru" else 21, 7)


def test_gate_may_sort_equal_lengths_differently():
    module, x, gate = fastmc.nn.GatedGRU(5, 7), torch.randn(2, 3, 5), torch.rand(2, 3)
    sizes = torch.tensor([2, 2, 2])
    flipped = PackedSequence(gate.flip(0).T.flatten(), sizes, torch.tensor([1, 0]))
    assert_close(module(PackedSequence(x.transpose(0, 1).flatten(0, 1), sizes), flipped), module(x, gate))


def test_bad_input_names_its_cause():
    module, x, gate = fastmc.nn.GatedGRU(5, 7), torch.randn(4, 6, 5), torch.rand(4, 6)
    for error, message, call in [
        (TypeError, "both or neither", lambda: module(pack(x), gate)),
        (ValueError, "its own lengths", lambda: module(pack(x), pack(gate), mask=LENGTHS)),
        (ValueError, "different lengths", lambda: module(pack(x), pack(gate, LENGTHS.clamp(max=5)))),
        (ValueError, "different lengths", lambda: module(pack(x), pack(gate, LENGTHS.flip(0)))),
        (ValueError, r"gate has shape \(13,\)", lambda: module(pack(x)._replace(data=x[0]), pack(gate))),
        (ValueError, "mode is 'gru'", lambda: fastmc.nn.GatedGRU(5, 7, mode="gru")),
        (ValueError, "hidden_size is 0", lambda: fastmc.nn.GatedGRU(5, 0)),
    ]:
        with pytest.raises(error, match=message):
            call()
