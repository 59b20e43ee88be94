// Prints, for each instruction, how many entries of layouts.h were compared with CuTe's and how many differ.
#include <cstdio>
#include <cute/tensor.hpp>
// After the header above, which they rely on.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "layouts.h"

namespace {

template <class Agrees>
void report(const char* name, int elements, Agrees agrees) {
  int differing = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < elements; ++element) differing += !agrees(lane, element);
  }
  std::printf("%s %d %d\n", name, 32 * elements, differing);
}

// CuTe maps (lane, element) to a column-major index into A [M,K], B [N,K] or C [M,N].
template <class Instruction>
void check_mma(const char* a, const char* b, const char* c) {
  using Traits = cute::MMA_Traits<Instruction>;
  report(a, 8, [](int lane, int element) {
    const auto [m, k] = emulator::mma_a(lane, element);
    return typename Traits::ALayout()(lane, element) == m + 16 * k;
  });
  report(b, 4, [](int lane, int element) {
    const auto [k, n] = emulator::mma_b(lane, element);
    return typename Traits::BLayout()(lane, element) == n + 8 * k;
  });
  report(c, 4, [](int lane, int element) {
    const auto [m, n] = emulator::mma_c(lane, element);
    return typename Traits::CLayout()(lane, element) == m + 16 * n;
  });
}

// CuTe maps (lane, bit) of the source and of the destination into one space of bits.
template <class Instruction>
void check_ldmatrix(const char* name, bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  report(name, 8, [&](int lane, int element) {
    const auto [source_lane, column] = emulator::ldmatrix(lane, element, transposed);
    return typename Traits::DstLayout()(lane, 16 * element) == typename Traits::SrcLayout()(source_lane, 16 * column);
  });
}

}  // namespace

int main() {
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>("float16.a", "float16.b", "float16.c");
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>("bfloat16.a", "bfloat16.b", "bfloat16.c");
  check_ldmatrix<cute::SM75_U32x4_LDSM_N>("ldmatrix", false);
  check_ldmatrix<cute::SM75_U16x8_LDSM_T>("ldmatrix.trans", true);
  check_ldmatrix<cute::SM75_U16x8_LDSM_T>("mismatched", false);  // shows that the comparison can fail
}
