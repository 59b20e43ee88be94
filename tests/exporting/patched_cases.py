"""Models to patch and export, in the form of `cases.py`. The tests compare their files with the unpatched models."""

from unittest import mock

import torch
from torch import randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bench import dien
from tests.adapters import look_alikes
from tests.adapters.look_alikes import WIDTH
from tests.adapters.patching import needs
from tests.exporting.cases import named
from tests.exporting.files import holes, lengths_up_to

VOCABULARIES = {"user": 20, "item": 50, "category": 10}


class Families(torch.nn.Module):
    def __init__(self):
        super().__init__()
        needs("torch_rechub")
        from torch_rechub.models.ranking.dien import AUGRU

        self.similarity, self.agru = look_alikes.LinearMatrixAttention(), look_alikes.AttentionGRU()
        self.augru = AUGRU(WIDTH)

    def inputs(self, batch, long, short):
        return randn(batch, long, WIDTH), randn(batch, short, WIDTH), holes(batch, long)

    def forward(self, x, query, mask):
        return named(
            similarity=self.similarity(x, query), agru=self.agru(x, x[..., 0]), augru=self.augru(x, query[:, 0], mask)
        )


class Coattention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = look_alikes.BiDAFAttention()

    def inputs(self, batch, long, short):
        return randn(batch, long, WIDTH), randn(batch, short, WIDTH), holes(batch, long), holes(batch, short)

    def forward(self, context, query, context_mask, query_mask):
        return named(flow=self.attention(context, query, context_mask, query_mask))


class PackedFamilies(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.recbole, self.fuxictr = look_alikes.DynamicRNN(), look_alikes.DynamicGRU("AGRU")

    def inputs(self, batch, long, _):
        return randn(batch, long, WIDTH), torch.rand(batch, long, 1), lengths_up_to(batch, long).clamp(min=1).roll(1)

    def forward(self, x, gate, lengths):
        packed = [pack_padded_sequence(y, lengths, batch_first=True, enforce_sorted=False) for y in (x, gate)]
        states, last = self.fuxictr(*packed)
        return named(
            recbole=pad_packed_sequence(self.recbole(*packed))[0], fuxictr=(pad_packed_sequence(states)[0], last)
        )


class Transformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Transformer(4, 2, 1, 1, 4, batch_first=True)

    def inputs(self, batch, long, short):
        padding = torch.arange(long) >= lengths_up_to(batch, long).clamp(min=1).unsqueeze(1)
        return randn(batch, long, 4), randn(batch, short, 4), padding, torch.ones(short, short).triu(1).bool()

    def forward(self, source, target, padding, future):
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_mask": future}
        return named(output=self.model(source, target, tgt_is_causal=True, **masks))


def _batch(size, steps):
    """The second sample has no history, and the first a full one."""
    with mock.patch.object(dien, "VOCABULARIES", VOCABULARIES):
        batch = dien.random_batch(size, steps, "cpu")
    batch["length"] = lengths_up_to(size, steps)
    for name in [name for name in batch if "hist_" in name]:
        batch[name] = batch[name].clamp(min=1) * (torch.arange(steps) < batch["length"].unsqueeze(1))
    return batch


def _with_large_weights(model):
    """With the packages' own initialisation, the recurrences' effect on a prediction is below the tolerance."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return model


class RechubDIEN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        needs("torch_rechub")
        with mock.patch.object(dien, "VOCABULARIES", VOCABULARIES):
            self.model = _with_large_weights(dien.rechub_task("cpu").model)
        self.names = [name for name in _batch(1, 1) if name not in ("length", "label")]

    def inputs(self, batch, long, _):
        values = _batch(batch, long)
        return tuple(values[name] for name in self.names)

    def forward(self, *features):
        return named(prediction=self.model(dict(zip(self.names, features, strict=True)))[0])


class DeepCTRDIEN(torch.nn.Module):
    """Its input is one matrix, with a column for each step of a fixed length."""

    STEPS = 5

    def __init__(self, gru_type="AUGRU"):
        super().__init__()
        needs("deepctr_torch")
        with mock.patch.object(dien, "VOCABULARIES", VOCABULARIES):
            self.model = _with_large_weights(dien.deepctr_task(self.STEPS, "cpu", gru_type).model)

    def inputs(self, batch, *_):
        values = _batch(batch, self.STEPS)
        return (torch.cat([values[name].view(batch, -1) for name in self.model.feature_index], 1).float(),)

    def forward(self, features):
        return named(prediction=self.model(features), loss=self.model.aux_loss)
