#include "cpu/kernels/entries.h"
#include "cpu/kernels/gate_scores.h"

namespace fastmc::FASTMC_ISA {

constexpr float kPaddingScore = -1e4f;

template <>
void forward(const GateScores& call, const Tensors& outputs, const Tensors& saved) {
  Scratch shared;
  const GateScoresPlan plan(call, shared);
  const Right weight = pack_transposed(plan.weight, plan.features, plan.units, shared);
  const float bias = read_one(call.bias_out, 0, 0);
  const int64_t units = plan.units;
  const Plane scores(outputs.at[0]);

  parallel(plan.parts, plan.workers, [&](int64_t part, Scratch& scratch) {
    FactChunks chunk(plan, part, scratch);
    const Matrix offset = gather(call.offset, chunk.stories, units, scratch);
    const Matrix hidden = new_matrix(chunk.kRows, units, scratch);
    const Matrix padding{new_matrix(1, plan.length, scratch).data, 0};
    for (int64_t t = 0; t < plan.length; t += kLanes) store(padding.data + t, splat(kPaddingScore));
    write(scores, chunk.stories, plan.length, padding);

    while (chunk.next()) {
      gemm({chunk.rows, units, plan.features}, chunk.features, weight, hidden);
      for (const Run& run : chunk) {
        const Matrix own = hidden.from_row(run.row);
        for (int64_t r = 0; r < run.facts.count; ++r) {
          for (int64_t i = 0; i < units; i += kLanes)
            store(own[r] + i, tanh(load(own[r] + i) + load(offset[run.slot] + i)));
        }
        for (int64_t r = 0; r < run.facts.count; ++r) {
          write_one(scores, run.story, run.facts[r], dot(own[r], plan.weight_out, units) + bias);
        }
        write({saved.at[0], run.story}, run.facts, units, own);
      }
    }
  });
}

}  // namespace fastmc::FASTMC_ISA
