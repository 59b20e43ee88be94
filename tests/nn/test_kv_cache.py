import copy
import itertools

import pytest
import torch

import fastmc
from fastmc.nn import KVCache
from tests.nn.comparing import assert_close, randomised, results

# Prompts padded at the end, at the start and in the middle, then steps after which one sample has finished.
KEPT = torch.tensor([[1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 1, 0, 0]]).bool()
CHUNKS = [4, 1, 2]


def attention(**options):
    return randomised(fastmc.nn.MultiheadAttention(8, 2, batch_first=True, **options))


@pytest.mark.op("masked_attention")
@pytest.mark.parametrize("heads", [(), (2,)])
def test_decoding_with_own_projections_equals_one_causal_call(target, heads):
    query, key, value = torch.randn(3, 3, *heads, 7, 8, device=target.device)
    kept, cache, outputs = KEPT.to(target.device), KVCache(7), []
    with torch.no_grad():
        for q, k, v, new in zip(
            *(x.split(CHUNKS, -2) for x in (query, key, value)), kept.split(CHUNKS, 1), strict=True
        ):
            keys, values, mask = cache.append(k, v, mask=new)
            options = {"key_mask": mask, "query_mask": new, "align": "bottom_right"}
            outputs.append(fastmc.masked_attention(q, keys, values, is_causal=True, **options))
    whole = fastmc.masked_attention(query, key, value, is_causal=True, key_mask=kept, query_mask=kept)
    assert_close(torch.cat(outputs, -2), whole)
    assert (cache.steps, cache.lengths.tolist()) == (7, [5, 6, 4])


def test_decoding_through_the_module_equals_one_causal_call_with_its_gradients(launches):
    def stepwise(module, x):
        cache, chunks = KVCache(9), zip(x.split(CHUNKS, 1), KEPT.split(CHUNKS, 1), strict=True)
        return torch.cat([module(y, y, y, ~new, is_causal=True, cache=cache)[0] for y, new in chunks], 1)[KEPT]

    def whole(module, x):
        later = torch.ones(7, 7, dtype=torch.bool).triu(1)
        return torch.nn.MultiheadAttention.forward(module, x, x, x, ~KEPT, False, later)[0][KEPT]

    module, x = attention(), torch.randn(3, 7, 8)
    assert_close(results(module, x, call=stepwise), results(module, x, call=whole))
    assert launches["masked_attention", "backward"] == len(CHUNKS)


def test_attn_mask_spans_the_cached_steps():
    module, cache, x, bias = attention(), KVCache(7), torch.randn(3, 7, 8), torch.randn(7, 7)
    module(*[x[:, :4]] * 3, cache=cache)
    later = torch.ones(7, 7, dtype=torch.bool).triu(1)
    expected = module(x, x, x, attn_mask=bias.masked_fill(later, -torch.inf))
    got = module(*[x[:, 4:]] * 3, attn_mask=bias[4:], is_causal=True, cache=cache)
    assert_close(got, [y[:, 4:] for y in expected])


@pytest.mark.parametrize("options", [{}, {"kdim": 5, "vdim": 5}])
def test_memory_is_projected_once_and_then_read(options):
    module, cache = attention(**options), KVCache(7)
    first, second, memory = torch.randn(3, 1, 8), torch.randn(3, 2, 8), torch.randn(3, 7, module.kdim)
    module(first, memory, memory, ~KEPT, cache=cache)
    assert_close(module(second, None, None, cache=cache), module(second, memory, memory, ~KEPT))
    assert cache.steps == 7


@pytest.mark.parametrize("index", [[2, 0, 0], [0, 0, 1, 1, 2, 2], [1], []])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_reorder_moves_keys_values_and_lengths(index, mode):
    key, value, index = torch.randn(3, 2, 7, 4), torch.randn(3, 2, 7, 5), torch.tensor(index, dtype=torch.int64)
    cache = KVCache(8)
    with mode():
        cache.append(key[:, :, :4], value[:, :, :4], mask=KEPT[:, :4])
        cache.reorder(index)
        got = cache.append(key[index, :, 4:], value[index, :, 4:], mask=KEPT[index, 4:])
    assert_close(got, (key[index], value[index], KEPT[index]))
    assert_close(cache.lengths, KEPT[index].sum(1))


def test_masked_and_unmasked_steps_mix():
    cache, x = KVCache(6), torch.randn(2, 2, 4)
    assert cache.append(x, x)[2] is None
    assert cache.lengths.tolist() == [2, 2]
    cache.append(x, x, mask=torch.tensor([1, 0]))
    assert cache.append(x, x)[2].int().tolist() == [[1, 1, 1, 0, 1, 1], [1, 1, 0, 0, 1, 1]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_memory_follows_the_steps_and_not_the_capacity(mode):
    cache, x = KVCache(2**40), torch.randn(2, 1, 4, requires_grad=True)
    with mode():
        every_step = [cache.append(x, x)[0] for _ in range(500)]
    sizes = {keys.untyped_storage().data_ptr(): keys.untyped_storage().nbytes() for keys in every_step}
    assert sum(sizes.values()) <= 4 * 500 * x.nbytes


MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.mark.parametrize("keys_need_grad", [True, False])
@pytest.mark.parametrize("reorders", [False, True])
def test_any_mix_of_gradient_modes_gives_the_gradients_of_cat(keys_need_grad, reorders):
    query, new = torch.randn(3, 1, 4, requires_grad=True), torch.randn(4, 3, 1, 4, requires_grad=keys_need_grad)
    inputs, index = [query, new][: 1 + keys_need_grad], torch.tensor([2, 0, 0])
    for modes in itertools.product(MODES, repeat=3):
        cache, joined, kept, losses = KVCache(9), new.new_empty(3, 0, 4), KEPT[:, :0], [0, 0]
        for step, mode in enumerate([*modes, torch.enable_grad]):
            x, flags = new[step], KEPT[:, step, None]
            with mode():
                cache.append(x, x, mask=flags)
                if reorders:
                    cache.reorder(index)
            with torch.set_grad_enabled(mode is torch.enable_grad):
                joined, kept = torch.cat([joined, x], 1), torch.cat([kept, flags], 1)
                joined, kept = (joined[index], kept[index]) if reorders else (joined, kept)
            for i, (keys, values, mask) in enumerate([cache.read(), (joined, joined, kept)]):
                losses[i] += (query @ keys.mT).where(mask[:, None], 0).sin().matmul(values).sum()
        assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_compiled_decoder_that_owns_its_cache_stops_recompiling(mode):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.cache = attention(), KVCache(40)

        def forward(self, x, padding):
            return self.attention(x, x, x, padding, need_weights=False, is_causal=True, cache=self.cache)[0]

    torch.compiler.reset()
    eager, steps = Decoder(), list(zip(torch.randn(40, 3, 1, 8), torch.rand(40, 3, 1) < 0.2, strict=True))
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, backend="eager")
    with mode():
        got = [compiled(*step) for step in steps[:4]]
        with torch.compiler.set_stance("fail_on_recompile"):
            got += [compiled(*step) for step in steps[4:-1]]
        assert_close(got, [eager(*step) for step in steps[:-1]])


def test_a_copy_is_independent():
    cache, x = KVCache(9), torch.randn(3, 2, 1, 4)
    cache.append(x[0], x[0])
    fork = copy.copy(cache)
    cache.append(x[1], x[1])
    assert_close(fork.append(x[2], x[2])[0], torch.cat([x[0], x[2]], 1))
    assert_close(cache.read()[0], torch.cat([x[0], x[1]], 1))


def test_a_cache_pickled_by_the_first_release_still_works():
    x, cache = torch.randn(3, 7, 4), KVCache.__new__(KVCache)
    cache.__setstate__({"_capacity": 7, "_steps": 4, "_buffers": [x.clone(), -x], "_kept": KEPT.clone()})
    assert_close(cache.append(x[:, :3], x[:, :3])[::2], (x[:, [0, 1, 2, 3, 0, 1, 2]], KEPT | (torch.arange(7) > 3)))


def test_a_call_that_the_op_refuses_leaves_the_cache_as_it_was():
    module, cache, x = attention(), KVCache(9), torch.randn(3, 2, 8)
    for steps in (0, 2):
        with pytest.raises(TypeError, match="attn_mask has dtype"):
            module(x, x, x, attn_mask=torch.zeros(2, steps + 2, dtype=torch.float64), cache=cache)
        assert cache.steps == steps
        module(x, x, x, cache=cache)


def test_full_cache_raises_and_stays_usable_until_reset():
    cache, x = KVCache(3), torch.randn(2, 2, 4)
    cache.append(x, x)
    with pytest.raises(ValueError, match="2 more steps do not fit: it holds 2, and its capacity is 3"):
        cache.append(x, x)
    assert_close(cache.append(x[:, :1], x[:, :1])[0], x[:, [0, 1, 0]])
    cache.reset()
    assert_close(cache.append(x[:1], x[:1])[0], x[:1])


def test_bad_input_names_its_cause_and_changes_nothing():
    cache, x = KVCache(9), torch.randn(3, 2, 1, 4)
    cache.append(x, x)
    y = torch.randn(3, 2, 8)
    for error, message, call in [
        (ValueError, "capacity is 0", lambda: KVCache(0)),
        (ValueError, "empty", KVCache(1).read),
        (ValueError, "key has shape .* cached steps need", lambda: cache.append(x[:2], x[:2])),
        (ValueError, "value has shape .* cached steps need", lambda: cache.append(x, x[..., :3])),
        (ValueError, "one value for each key", lambda: cache.append(x, x[:2])),
        (TypeError, "key has dtype torch.float64", lambda: cache.append(x.double(), x.double())),
        (ValueError, "length 2", lambda: cache.append(x, x, mask=torch.tensor([1, 2, 1]))),
        (ValueError, "index holds 3", lambda: cache.reorder(torch.tensor([0, 3]))),
        (TypeError, "index is torch.bool", lambda: cache.reorder(torch.ones(3, dtype=torch.bool))),
        (ValueError, "add_zero_attn", lambda: attention(add_zero_attn=True)(y, y, y, cache=cache)),
        (ValueError, "a new key per query", lambda: attention()(y, None, None, is_causal=True, cache=cache)),
        (TypeError, "a cache needs bool", lambda: attention()(y, y, y, torch.zeros(3, 2), cache=cache)),
        (ValueError, "attn_mask has shape", lambda: attention()(y, y, y, attn_mask=torch.zeros(2, 2), cache=cache)),
        (ValueError, "batch of 1", lambda: attention()(y[:1], None, None, cache=cache)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_close(cache.read(), (x, x, None))
