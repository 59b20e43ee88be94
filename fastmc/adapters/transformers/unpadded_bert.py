"""Running Hugging Face's BERT-like encoders on the kept positions alone.

Only the stack of layers is swapped. The model around it, its configuration and its attention implementation do not
change. So a call that runs padded uses transformers' own code, and the files of `save_pretrained` do not mention
fastmc.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial, wraps
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from fastmc import private, user_code
from fastmc.adapters.adapter import Adapter, Arguments
from fastmc.adapters.probe.inputs import ProbeInputs
from fastmc.adapters.transformers.rowwise import LayerKind
from fastmc.nn.torch_masks import additive, adds_no_bias, hidden_by
from fastmc.tracing import can_read_values
from fastmc.unpadded import RowAttention, Rows, dropped, with_finite_padding, with_zero_padding

# With any of these options, a layer does more than plain self-attention.
_OTHER_ATTENTION = ("cache", "past_key_values", "position_bias", "softcap")


class _Family(Adapter, LayerKind):
    """The adapter for one design of layer stack in transformers. A subclass says how to run one layer on rows."""

    is_probed = False  # `obstacle` probes a single layer instead, which takes much less memory.

    stack_suffix: str  # The name of the stack's class ends with this.
    output_class: str  # The class of the stack's result, in `transformers.modeling_outputs`.
    attention_path: str  # The path from a layer to its self-attention module.
    bypassed: tuple[str, ...]  # The paths of the parts that `run_layer` does not call, each after its parent's.

    def __init__(self, name: str, *sources: str) -> None:
        self.name = f"{name} without padding"
        self.sources = {f"transformers.models.{source}" for source in sources}

    @abstractmethod
    def run_layer(self, layer: Any, attention: RowAttention, x: Tensor) -> Tensor:
        """Compute `layer` on the gathered rows `x` [rows,width]."""

    def is_theirs(self, cls: type) -> bool:
        """Whether a class is defined in one of this family's modules of transformers."""
        return cls.__module__ in self.sources

    def other_code(self, module: Module) -> str | None:
        """Name what makes `module` other than a stock module of this family, or return None."""
        stock = next(filter(self.is_theirs, type(module).__mro__), None)
        return f"it is a {type(module).__name__}" if stock is None else user_code.other_code(module, stock)

    def config(self, stack: Any) -> Any:
        return attrgetter(self.attention_path)(stack.layer[0]).config

    # Recognising and swapping a stack.

    def recognises(self, module: Any) -> bool:
        return any(self.is_theirs(base) and base.__name__.endswith(self.stack_suffix) for base in type(module).__mro__)

    def obstacle(self, module: Any) -> str | None:
        if (version := sys.modules["transformers"].__version__).startswith("4."):
            return f"this needs transformers 5, and {version} is installed: pip install --upgrade transformers"
        if reason := self.stack_obstacle(module):
            return reason
        # Another version of transformers may compute something else under the same names.
        difference = self.difference(module.layer[0], self.config(module).hidden_size)
        return difference and f"layer.0 {difference}, so this version of transformers is not supported"

    def stack_obstacle(self, stack: Any) -> str | None:
        if len(stack.layer) == 0:
            return "it has no layers"
        if reason := self.other_code(stack):
            return f"its forward is not that of transformers: {reason}"
        for index, layer in enumerate(stack.layer):
            for path in ("", *self.bypassed):
                if reason := self.other_code(layer.get_submodule(path)):
                    name = f"layer.{index}.{path}".rstrip(".")
                    return f"{name} has other code than transformers', which may read the padding: {reason}"
        config = self.config(stack)
        if getattr(config, "is_decoder", False):
            return "it is a decoder"
        if (implementation := private.attention_implementation(config)) not in ("sdpa", "eager", None):
            return f'its attention implementation is "{implementation}", not "sdpa" or "eager"'
        if reason := self._replaced_attention(stack, implementation):
            return reason
        for index, layer in enumerate(stack.layer):
            checked = [layer.get_submodule(path) for path in ("", *self.bypassed)]
            if reason := self.layer_obstacle(f"layer.{index}", layer, config.hidden_size, checked):
                return reason
        return None

    def _replaced_attention(self, stack: Any, implementation: str | None) -> str | None:
        """Users can also register their own attention function under one of the stock names."""
        home = sys.modules[next(filter(self.is_theirs, type(stack).__mro__)).__module__]
        function = getattr(home, "ALL_ATTENTION_FUNCTIONS", {}).get(implementation)
        return function and user_code.replaced_function(function, f"{implementation}_attention_forward")

    def subclass_parts(self, original: type[Module]) -> tuple[tuple[type, ...], dict[str, Any]]:
        @wraps(original.forward)
        def forward(
            stack: Module, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **options: Any
        ) -> Any:
            kept = _kept(hidden_states, attention_mask)
            if kept is None or (can_read_values(kept) and kept.all()):
                return original.forward(stack, hidden_states, attention_mask, *args, **options)
            if can_read_values(kept) and not args and self.covers(stack, options):
                return self.run(stack, hidden_states, attention_mask, kept, options)
            output = original.forward(stack, with_finite_padding(hidden_states, kept), attention_mask, *args, **options)
            output.last_hidden_state = with_zero_padding(output.last_hidden_state, _computed(kept))
            return output

        return (original,), {"forward": forward}

    def probe_calls(self, module: Any, probe: ProbeInputs) -> Iterator[Arguments]:
        return iter(())

    def kept_positions(self, module: Any, args: Arguments, options: dict[str, Any]) -> Tensor | None:
        given = dict(zip(("hidden_states", "attention_mask"), args, strict=False)) | options
        kept = _kept(given["hidden_states"], given.get("attention_mask"))
        return None if kept is None else _computed(kept)

    # Running one call on rows.

    def covers(self, stack: Any, options: dict[str, Any]) -> bool:
        if any(options.get(name) is not None for name in _OTHER_ATTENTION) or self.stack_obstacle(stack):
            return False
        return not options.get("output_attentions", self.config(stack).output_attentions)

    def run(self, stack: Any, padded: Tensor, mask: Tensor, kept: Tensor, options: dict[str, Any]) -> Any:
        from transformers import modeling_outputs

        computed, key_mask = _computed(kept), mask[:, :1, :1]
        rows, has_extra_queries = Rows(computed), not computed.equal(kept)
        is_biased = key_mask.requires_grad or not adds_no_bias(key_mask)
        # A padded first position is computed as a query, but needs the mask to stay hidden as a key.
        attention = RowAttention(rows, rows, key_mask if has_extra_queries or is_biased else None)
        x = rows.gather(with_finite_padding(padded, kept) if has_extra_queries else padded)
        wants_hidden_states = options.get("output_hidden_states", self.config(stack).output_hidden_states)
        for layer in stack.layer:
            run_layer = partial(self.run_layer, layer, attention)
            checkpoint = private.checkpointing_function(layer)
            x = run_layer(x) if checkpoint is None else checkpoint(run_layer, x)
            if wants_hidden_states:  # Transformers collects them with hooks, and the layer has no other hooks.
                before, padded = padded, rows.scatter(x)
                for hook in private.own_forward_hooks(layer):
                    hook(layer, (before,), padded)
                x = rows.gather(padded)  # The next layer reads the collected tensor, so that it gets its gradient.
        return getattr(modeling_outputs, self.output_class)(
            last_hidden_state=padded if wants_hidden_states else rows.scatter(x)
        )

    # Probing a layer, as `LayerKind` requires.

    def is_rowwise(self, cls: type) -> bool:
        return self.is_theirs(cls) or super().is_rowwise(cls) or cls.__module__ == "transformers.activations"

    def padded(self, layer: Any, x: Tensor, kept: Tensor) -> Tensor:
        for part in layer.modules():
            part.chunk_size_feed_forward = 0  # The probe's length may not be a multiple of the chunk size.
        output: Tensor = layer(x, additive(~kept, x.dtype)[:, None, None])
        return output

    def unpadded(self, layer: Any, x: Tensor, rows: Rows) -> Tensor:
        return self.run_layer(layer, RowAttention(rows, rows), x)


def _kept(x: Tensor, mask: Any) -> Tensor | None:
    """The kept positions [B,T], from the attention mask [B,1,T,T] that transformers has made or passed on.

    A mask that differs between queries or heads does not say what is padding, so every position is then kept. The
    result is None for a mask of any other form.
    """
    if not isinstance(mask, Tensor) or mask.dim() != 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        return None
    if can_read_values(mask) and (mask.shape[0] not in (1, len(x)) or mask.shape[3] != x.shape[1]):
        return None
    keys = mask[:, 0, 0]
    hidden = ~keys if mask.dtype == torch.bool else hidden_by(keys)
    # A learned mask needs a gradient for each of its entries, even while they are equal.
    if mask.requires_grad and mask.shape[1:3] != (1, 1):
        return None
    return ~(hidden & (mask == mask[:, :1, :1]).all()).expand(x.shape[0], -1)


def _computed(kept: Tensor) -> Tensor:
    """The kept positions, and each non-empty sample's first, which poolers read even if it is padding."""
    return torch.cat([kept.any(1, keepdim=True), kept[:, 1:]], 1)


def _attend(module: Any, linears: tuple[Module, ...], attention: RowAttention, x: Tensor) -> Tensor:
    query, key, value = (linear(x).unflatten(1, (-1, module.attention_head_size)) for linear in linears)
    return attention(query, key, value, module.dropout.p if module.training else 0.0, module.scaling)


def _in_chunks(feed_forward: Callable[[Tensor], Tensor], steps: int, attention: RowAttention, x: Tensor) -> Tensor:
    """Apply `feed_forward` to `steps` times the batch size rows at once, to honour `chunk_size_feed_forward`."""
    if steps <= 0:
        return feed_forward(x)
    return torch.cat([feed_forward(chunk) for chunk in x.split(steps * len(attention.queries.kept))])


class _Bert(_Family):
    stack_suffix = "Encoder"
    output_class = "BaseModelOutputWithPastAndCrossAttentions"
    attention_path = "attention.self"
    bypassed = "attention", "attention.self"

    def run_layer(self, layer: Any, attention: RowAttention, x: Tensor) -> Tensor:
        def feed_forward(x: Tensor) -> Tensor:
            return self._output(layer.output, layer.intermediate(x), x)

        self_attention = layer.attention.self
        x = self._output(
            layer.attention.output,
            _attend(self_attention, (self_attention.query, self_attention.key, self_attention.value), attention, x),
            x,
        )
        return _in_chunks(feed_forward, layer.chunk_size_feed_forward, attention, x)

    def _output(self, module: Any, x: Tensor, residual: Tensor) -> Tensor:
        """The projection, dropout, residual sum and norm that end each half of a layer.

        Bottleneck adapters (for fine-tuning) replace this module with their own, which is then simply called.
        """
        if self.other_code(module):
            return cast(Tensor, module(x, residual))
        return cast(Tensor, module.LayerNorm(dropped(module.dropout, module.dense(x), residual=residual)))

    def unfamiliar_functions(self, layer: Any) -> dict[str, Any]:
        return _function("intermediate.intermediate_act_fn", getattr(layer.intermediate, "intermediate_act_fn", None))


class _DistilBert(_Family):
    stack_suffix = "Transformer"
    output_class = "BaseModelOutput"
    attention_path = "attention"
    bypassed = "attention", "ffn"

    def run_layer(self, layer: Any, attention: RowAttention, x: Tensor) -> Tensor:
        def feed_forward(x: Tensor) -> Tensor:
            return dropped(ffn.dropout, ffn.lin2(ffn.activation(ffn.lin1(x))), residual=x)

        self_attention, ffn = layer.attention, layer.ffn
        x = layer.sa_layer_norm(
            self_attention.out_lin(
                _attend(
                    self_attention, (self_attention.q_lin, self_attention.k_lin, self_attention.v_lin), attention, x
                )
            )
            + x
        )
        output: Tensor = layer.output_layer_norm(_in_chunks(feed_forward, ffn.chunk_size_feed_forward, attention, x))
        return output

    def unfamiliar_functions(self, layer: Any) -> dict[str, Any]:
        return _function("ffn.activation", layer.ffn.activation)


def _function(path: str, activation: Any) -> dict[str, Any]:
    return {} if activation is None or isinstance(activation, Module) else {path: activation}


# Each of these models in transformers has its own copy of BERT's layer classes.
_BERTS = ("bert", "camembert", "electra", "ernie", "roberta", "roc_bert", "xlm_roberta")

ADAPTERS = (
    _Bert("Hugging Face BERT", *(f"{name}.modeling_{name}" for name in _BERTS), "data2vec.modeling_data2vec_text"),
    _DistilBert("Hugging Face DistilBERT", "distilbert.modeling_distilbert"),
)
