// Defines this instruction set's KernelTable.
#include "cpu/entries.h"
#include "cpu/runtime/kernel_table.h"

namespace fastmc::FASTMC_ISA {

template <class Call>
constexpr Kernel<Call> kKernel{forward<Call>, backward<Call>};

const KernelTable kKernels{kKernel<TrilinearSimilarity>,
                           kKernel<BiAttention>,
                           kKernel<GatedGRU>,
                           kKernel<Recurrent>,
                           kKernel<EpisodicMemory>,
                           kKernel<MaskedAttention>,
                           kKernel<VarlenAttn>,
                           kKernel<Dropout>,
                           kKernel<RecurrentCell>,
                           kKernel<CompiledScan>,
                           {forward<SelfAttention>, nullptr},
                           {forward<FrozenLinear>, nullptr},
                           {forward<EncoderLayer>, nullptr},
                           summarise_cell};

}  // namespace fastmc::FASTMC_ISA
