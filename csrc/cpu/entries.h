// The entry points of the kernels. Each op specialises `forward` and `backward` for its call, and table.cpp collects
// them.
#pragma once

#include "common/calls.h"
#include "cpu/runtime/records.h"

namespace fastmc::FASTMC_ISA {

template <class Call>
void forward(const Call& call, const Tensors& outputs, const Tensors& saved);

template <class Call>
void backward(const Call& call, const Tensors& saved, const Tensors& grad_outputs, const Call& grads);

// These specialisations are declared here because the layers call them.
template <>
void forward(const VarlenAttn& call, const Tensors& outputs, const Tensors& saved);
template <>
void forward(const MaskedAttention& call, const Tensors& outputs, const Tensors& saved);

CellSummary summarise_cell(size_t index);

}  // namespace fastmc::FASTMC_ISA
