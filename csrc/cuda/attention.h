// The host's entry points: they launch masked_attention and varlen_attn on one device and stream.
#pragma once

#include <functional>

#include "common/calls.h"
#include "cuda/runtime.h"

namespace fastmc::gpu {

// Allocates the given number of floats on the device, aligned to 16 bytes. They stay valid until the launches have run.
using Allocate = std::function<float*(int64_t)>;

// `outputs` holds the output and, if they are wanted, the weights. `saved` is empty in inference, and otherwise
// receives the row statistics, as contiguous float32 [B,heads,L,2].
void attention_forward(const MaskedAttention& call, const Tensors& outputs, const Tensors& saved,
                       const LaunchContext& context, const Allocate& allocate);

// `saved` holds the row statistics and then the outputs. `grads` has a tensor for each input that needs a gradient.
void attention_backward(const MaskedAttention& call, const Tensors& saved, const Tensors& output_grads,
                        const MaskedAttention& grads, const LaunchContext& context, const Allocate& allocate);

// These overloads take variable lengths. Their statistics are [heads,R,2], for the R query rows of all the samples.
void attention_forward(const VarlenAttn& call, const Tensors& outputs, const Tensors& saved,
                       const LaunchContext& context, const Allocate& allocate);
void attention_backward(const VarlenAttn& call, const Tensors& saved, const Tensors& output_grads,
                        const VarlenAttn& grads, const LaunchContext& context, const Allocate& allocate);

}  // namespace fastmc::gpu
