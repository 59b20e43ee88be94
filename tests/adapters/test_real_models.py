"""Real models give the same outputs, gradients and loss curve after `patch`."""

import pytest
import torch
import torch.nn.functional as F

from bench import dien
from tests.adapters.patching import needs, patched_copy
from tests.nn.comparing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:enable_nested_tensor")
STEPS = 20


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr(dien, "VOCABULARIES", {"user": 20, "item": 50, "category": 10})


def history(task, batches):
    """Predictions in eval mode; then in training, the first prediction and gradients, and the loss curve."""
    with torch.no_grad():
        inference = task.evaluate(task.model.eval(), batches[0])[0]
    prediction, loss = task.evaluate(task.model.train(), batches[0])
    gradients = torch.autograd.grad(loss, list(task.model.parameters()), allow_unused=True)
    step = task.trainer(batches)
    return inference, prediction, gradients, torch.stack([step() for _ in range(STEPS)])


def assert_same_history(stock, batches):
    fused = dien.Task(patched_copy(stock.model), stock.evaluate)
    expected = history(stock, batches)
    assert_close(history(fused, batches), expected)
    assert expected[3][-2:].sum() < 0.95 * expected[3][:2].sum()


def dien_batches():
    return [dien.random_batch(16, 12, "cpu") for _ in range(2)]


@pytest.mark.parametrize("gru_type", ["AUGRU", "AGRU", "AIGRU", "GRU"])
def test_deepctr_dien(launches, gru_type):
    needs("deepctr_torch")
    # With the default initialisation (std 1e-4), the recurrences' effect on every result is below the tolerance.
    task = dien.deepctr_task(12, "cpu", gru_type, init_std=0.1)
    for table in task.model.embedding_dict.values():
        torch.nn.init.normal_(table.weight, std=0.5)
    for name, parameter in task.model.interest_evolution.interest_evolution.named_parameters():
        torch.nn.init.normal_(parameter, std=0.1 if "weight" in name else 0.3)
    assert_same_history(task, dien_batches())
    gated = gru_type in ("AUGRU", "AGRU")
    assert launches["gated_gru", "backward"] == (STEPS + 1) * gated
    assert launches["recurrent", "backward"] == (STEPS + 1) * (2 - gated)


def test_rechub_dien(launches):
    needs("torch_rechub")
    task = dien.rechub_task("cpu")
    for table in task.model.embedding.embed_dict.values():
        torch.nn.init.normal_(table.weight[1:], std=0.5)
    assert_same_history(task, dien_batches())
    assert launches["gated_gru", "backward"] == launches["recurrent", "backward"] == 2 * (STEPS + 1)


def test_rechub_dien_runs_under_autocast():
    needs("torch_rechub")
    stock, batch = dien.rechub_task("cpu").model.eval(), dien_batches()[0]
    fused = patched_copy(stock)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fused(batch), stock(batch), rtol=0.02, atol=0.02)


def test_importing_deepctr_starts_no_version_check():
    needs("deepctr_torch")
    assert dien.import_deepctr().check_version.__module__ == dien.__name__


@pytest.mark.parametrize("package", dien.PACKAGES)
def test_benchmark_steps_train_one_model_two_ways(launches, package):
    needs(package.replace("-", "_"))
    steps = dien.training_steps(package, "cpu")
    expected = steps["stock"]()
    assert not launches
    assert_close(steps["fastmc"](), expected)
    assert launches["gated_gru", "backward"] == launches["recurrent", "backward"] > 0


def translate(model, batch):
    source, target, labels, source_padding, target_padding = batch
    source, target = (x if model.batch_first else x.transpose(0, 1) for x in (source, target))
    output = model(
        source,
        target,
        tgt_mask=torch.ones(5, 5, dtype=torch.bool).triu(1),
        src_key_padding_mask=source_padding,
        tgt_key_padding_mask=target_padding,
        memory_key_padding_mask=source_padding,
    )
    output = output if model.batch_first else output.transpose(0, 1)
    return output, F.cross_entropy(output[~target_padding], labels[~target_padding])


def translation_batch():
    paddings = (torch.arange(length) >= torch.randint(1, length + 1, (4, 1)) for length in (7, 5))
    return torch.randn(4, 7, 16), torch.randn(4, 5, 16), torch.randint(16, (4, 5)), *paddings


@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"batch_first": True, "norm_first": True}])
def test_stock_transformer(launches, options):
    model = torch.nn.Transformer(16, 4, 2, 2, 32, dropout=0.0, **options)
    assert_same_history(dien.Task(model, translate), [translation_batch() for _ in range(2)])
    assert launches["masked_attention", "backward"] == 6 * (STEPS + 1)


@pytest.mark.parametrize("hooked", [False, True])
def test_an_encoder_skips_its_padding_in_inference_as_torch_s_does(launches, hooked):
    stock = torch.nn.Transformer(16, 4, 2, 1, 32, batch_first=True).encoder.eval()
    if hooked:
        stock.layers[0].register_forward_hook(lambda *_: None)
    fused, (source, _, _, padding, _) = patched_copy(stock), translation_batch()
    with torch.no_grad():
        assert_close(fused(source, src_key_padding_mask=padding), stock(source, src_key_padding_mask=padding))
    assert launches["varlen_attn", "forward"] == (0 if hooked else 2)
