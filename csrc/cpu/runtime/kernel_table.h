// The table of function pointers through which module.cpp reaches the kernels. Everything outside cpu/runtime is
// compiled once for each instruction set, in a namespace of that name, and each of those namespaces defines one table.
#pragma once

#include "common/calls.h"
#include "cpu/runtime/records.h"

namespace fastmc {

template <class Call>
struct Kernel {
  void (*forward)(const Call& call, const Tensors& outputs, const Tensors& saved);
  void (*backward)(const Call& call, const Tensors& saved, const Tensors& grad_outputs, const Call& grads);
};

struct KernelTable {
  Kernel<TrilinearSimilarity> trilinear_similarity;
  Kernel<BiAttention> bi_attention;
  Kernel<GatedGRU> gated_gru;
  Kernel<Recurrent> recurrent;
  Kernel<EpisodicMemory> episodic_memory;
  Kernel<MaskedAttention> masked_attention;
  Kernel<VarlenAttn> varlen_attn;
  Kernel<Dropout> dropout;
  Kernel<RecurrentCell> recurrent_cell;
  Kernel<CompiledScan> scan;
  // The next three have no backward pass.
  Kernel<SelfAttention> self_attention;
  Kernel<FrozenLinear> frozen_linear;
  Kernel<EncoderLayer> encoder_layer;
  CellSummary (*summarise_cell)(size_t index);  // The name is null past the last cell.
};

namespace baseline {
extern const KernelTable kKernels;
}
namespace avx2 {
extern const KernelTable kKernels;
}
namespace avx512 {
extern const KernelTable kKernels;
}

}  // namespace fastmc
