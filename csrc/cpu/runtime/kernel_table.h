// The table of function pointers through which module.cpp reaches the kernels. Everything in cpu/kernels is compiled
// once for each instruction set, in a namespace of that name, and each of those namespaces defines one table.
#pragma once

#include "common/calls.h"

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
  void (*self_attention)(const SelfAttention& call, const Tensors& outputs);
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
