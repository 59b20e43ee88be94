// masked_attention and varlen_attn on one device and stream.
#pragma once

#include <functional>

#include "common/calls.h"
#include "cuda/runtime.h"

namespace fastmc::gpu {

// Returns so many floats of device memory, aligned to 16 bytes, which last until the launches have run.
using Allocate = std::function<float*(int64_t)>;

// `saved` is empty, or holds the row statistics: contiguous float32 [B,heads,L,2].
void attention_forward(const MaskedAttention& call, const Tensors& outputs, const Tensors& saved, const Queue& queue,
                       const Allocate& allocate);

// `saved` holds the row statistics and then the outputs.
void attention_backward(const MaskedAttention& call, const Tensors& saved, const Tensors& output_grads,
                        const MaskedAttention& grads, const Queue& queue, const Allocate& allocate);

// The same for variable lengths, where the statistics are [heads,R,2].
void attention_forward(const VarlenAttn& call, const Tensors& outputs, const Tensors& saved, const Queue& queue,
                       const Allocate& allocate);
void attention_backward(const VarlenAttn& call, const Tensors& saved, const Tensors& output_grads,
                        const VarlenAttn& grads, const Queue& queue, const Allocate& allocate);

}  // namespace fastmc::gpu
