"""Which modules `include` and `exclude` select, and how the report lists layers that have no kernel."""

import pytest
import torch
from torch import nn

import fastmc


def two_parts():
    parts = {name: nn.ModuleDict({"gru": nn.GRU(2, 2), "lstm": nn.LSTM(2, 2)}) for name in ("first", "second")}
    return nn.ModuleDict({**parts, "tied": parts["first"]["gru"]})


@pytest.mark.parametrize(
    ("options", "swapped"),
    [
        ({"include": ["*.gru"], "exclude": ["second.*"]}, ["first.gru"]),
        ({"include": "second"}, ["second.gru", "second.lstm"]),
        ({"exclude": iter(["first", "*.lstm"])}, ["second.gru"]),
        ({"include": ["tied"]}, ["first.gru"]),
        ({"include": ["first"], "exclude": ["tied"]}, ["first.lstm"]),
        ({"include": []}, []),
    ],
)
def test_patterns(options, swapped):
    model = two_parts()
    report = fastmc.patch(model, **options)
    assert list(report.swapped) == swapped
    assert [name for name, x in model.named_modules() if isinstance(x, (fastmc.nn.GRU, fastmc.nn.LSTM))] == swapped
    assert len(report.left) == 4 - len(swapped)
    assert set(report.left.values()) <= {"it is excluded", "it is not included"}


@pytest.mark.parametrize("options", [{"include": "encoder"}, {"exclude": "decoder.layers.0.self_attn"}])
def test_a_decoder_that_reads_the_padding_of_a_selected_encoder_keeps_its_numbers(options):
    model = nn.Transformer(8, 2, 1, 1, 8, 0.0, batch_first=True)
    inputs, padding = torch.randn(2, 2, 3, 8), torch.arange(3) >= torch.tensor([[3], [1]])
    expected = model(*inputs, src_key_padding_mask=padding)
    report = fastmc.patch(model, skip_padding=True, **options)
    assert "without padding" in report.swapped["encoder"]
    assert "decoder" not in report.swapped
    torch.testing.assert_close(model(*inputs, src_key_padding_mask=padding), expected)


def test_bad_patterns():
    with pytest.warns(UserWarning, match="exclude has 'frist', which matches no name") as warned:
        fastmc.patch(two_parts(), exclude=["frist"])
    assert warned[0].filename == __file__
    with pytest.raises(TypeError, match="include holds a type"):
        fastmc.patch(two_parts(), include=nn.GRU)


def test_layers_without_a_kernel_are_named():
    own = {"plain": nn.RNNCellBase(2, 2, True, 1), "hidden": nn.RNNCellBase(2, 2, True, 1)}
    report = fastmc.patch(nn.ModuleDict({**own, "ours": fastmc.nn.EpisodicMemory(2, variant="dmn+")}), exclude="hidden")
    assert (list(report.unsupported), report.left) == (["plain"], {})
    assert str(report).splitlines()[:2] == [
        "fastmc.patch: 0 swapped, 0 left alone, 1 unsupported",
        f"  unsupported plain: {report.unsupported['plain']}",
    ]
