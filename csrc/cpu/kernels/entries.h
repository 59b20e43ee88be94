// The entry points of one instruction set's kernels: each op specialises both.
#pragma once

#include "common/calls.h"

namespace fastmc::FASTMC_ISA {

template <class Call>
void forward(const Call& call, const Tensors& outputs, const Tensors& saved);

template <class Call>
void backward(const Call& call, const Tensors& saved, const Tensors& output_grads, const Call& grads);

template <>
void forward(const MaskedAttention& call, const Tensors& outputs, const Tensors& saved);

// This one is for inference alone.
void self_attention(const SelfAttention& call, const Tensors& outputs);

}  // namespace fastmc::FASTMC_ISA
