// The entry points of the kernels. Each op specialises `forward` and `backward` for its call, and table.cpp collects
// them.
#pragma once

#include "common/calls.h"

namespace fastmc::FASTMC_ISA {

template <class Call>
void forward(const Call& call, const Tensors& outputs, const Tensors& saved);

template <class Call>
void backward(const Call& call, const Tensors& saved, const Tensors& grad_outputs, const Call& grads);

// This specialisation is declared here because self_attention calls it.
template <>
void forward(const MaskedAttention& call, const Tensors& outputs, const Tensors& saved);

// self_attention runs only in inference, so it has no backward.
void self_attention(const SelfAttention& call, const Tensors& outputs);

}  // namespace fastmc::FASTMC_ISA
