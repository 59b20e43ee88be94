// Defines this instruction set's KernelTable.
#include "cpu/kernel_table.h"
#include "cpu/kernels/entries.h"

namespace fastmc::FASTMC_ISA {

template <class Call>
constexpr Kernel<Call> kKernel{forward<Call>, backward<Call>};

const KernelTable kKernels{kKernel<TrilinearSimilarity>, kKernel<BiAttention>,    kKernel<GatedGRU>,
                           kKernel<Recurrent>,           kKernel<EpisodicMemory>, kKernel<MaskedAttention>,
                           kKernel<VarlenAttn>,          kKernel<Dropout>,        self_attention};

}  // namespace fastmc::FASTMC_ISA
