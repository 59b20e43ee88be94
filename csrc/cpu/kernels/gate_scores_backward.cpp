// Rebuilds each chunk's features. Each part sums the weights' gradients on its own, and the parts
// are then added in order.
#include "cpu/kernels/entries.h"
#include "cpu/kernels/gate_scores.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Gradients with a row for each story of a part.
struct StoryGrads {
  Matrix question, memory, offset, keys[2];
};

FASTMC_INLINE Vec times_sign(Vec x, Vec of) { return of > 0 ? x : of < 0 ? -x : Vec{}; }

// From the features' gradients to those of a run's facts, which replace the facts, and of its story.
void through_features(const GateScoresPlan& plan, const FactChunks& chunk, const Run& run, Matrix feature_grads,
                      const StoryGrads& sums) {
  const int64_t width = plan.width;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec question = load(chunk.question[run.slot] + i), memory = load(chunk.memory[run.slot] + i);
    Vec question_sum{}, memory_sum{}, key_sums[2] = {};
    for (int64_t row = run.row; row < run.row + run.facts.count; ++row) {
      const float* blocks = feature_grads[row] + i;
      const Vec fact = load(chunk.facts[row] + i), by_question = load(blocks), by_memory = load(blocks + width);
      const Vec from_question = times_sign(load(blocks + 2 * width), fact - question);
      const Vec from_memory = times_sign(load(blocks + 3 * width), fact - memory);
      Vec fact_grad = by_question * question + by_memory * memory + from_question + from_memory;
      question_sum += by_question * fact - from_question;
      memory_sum += by_memory * fact - from_memory;
      if (plan.has_matches) {
        fact_grad += load(blocks + 4 * width);
        for (int k = 0; k < 2; ++k) {
          const float match_grad = feature_grads[row][5 * width + k];
          fact_grad += match_grad * load(chunk.keys[k][run.slot] + i);
          key_sums[k] += match_grad * fact;
        }
      }
      store(chunk.facts[row] + i, fact_grad);
    }
    add_to(sums.question[run.slot] + i, question_sum);
    add_to(sums.memory[run.slot] + i, memory_sum);
    for (int k = 0; k < 2; ++k) add_to(sums.keys[k][run.slot] + i, key_sums[k]);
  }
}

// Gradients that every story adds to, for one part.
struct WeightGrads {
  Matrix weight, weight_out;
  double bias_out;
};

void run_part(const GateScoresPlan& plan, int64_t part, Right weight, const View& saved, Plane incoming,
              const GateScores& grads, WeightGrads& totals) {
  const int64_t width = plan.width, units = plan.units;
  Scratch scratch;
  FactChunks chunk(plan, part, scratch);
  const auto per_story = [&](int64_t columns) { return zero_matrix(chunk.stories.count, columns, scratch); };
  const StoryGrads sums{per_story(width), per_story(width), per_story(units), {per_story(width), per_story(width)}};
  const Matrix hidden = new_matrix(chunk.kRows, units, scratch), score_grads = new_matrix(1, chunk.kRows, scratch);
  const Matrix feature_grads = new_matrix(chunk.kRows, plan.features + kLanes, scratch);
  double bias_sum = 0;

  while (chunk.next()) {
    for (const Run& run : chunk) {
      read({saved, run.story}, run.facts, units, hidden.from_row(run.row));
      for (int64_t r = 0; r < run.facts.count; ++r)
        bias_sum += score_grads[0][run.row + r] = read_one(incoming, run.story, run.facts[r]);
    }
    gemm({1, units, chunk.rows}, score_grads, hidden, totals.weight_out, totals.weight_out);
    for (int64_t row = 0; row < chunk.rows; ++row) {
      for (int64_t i = 0; i < units; i += kLanes) {
        const Vec value = load(hidden[row] + i);
        store(hidden[row] + i, score_grads[0][row] * load(plan.weight_out + i) * (1 - value * value));
      }
    }
    gemm({units, plan.features, chunk.rows}, transposed(hidden), chunk.features, totals.weight, totals.weight);
    gemm({chunk.rows, plan.features, units}, hidden, weight, feature_grads);
    for (const Run& run : chunk) {
      add_column_sums(hidden.from_row(run.row), run.facts.count, units, sums.offset[run.slot]);
      through_features(plan, chunk, run, feature_grads, sums);
      write({grads.facts, run.story}, run.facts, width, chunk.facts.from_row(run.row));
    }
  }
  totals.bias_out = bias_sum;
  for (int64_t slot = 0; slot < chunk.stories.count; ++slot) {
    write_zeros({grads.facts, chunk.stories[slot]}, plan.orders[chunk.stories[slot]].padded(), width);
  }
  write(grads.question, chunk.stories, width, sums.question);
  write(grads.memory, chunk.stories, width, sums.memory);
  write(grads.offset, chunk.stories, units, sums.offset);
  for (int k = 0; k < 2; ++k) write(key_plane(grads.match_keys, k), chunk.stories, width, sums.keys[k]);
}

}  // namespace

template <>
void backward(const GateScores& call, const Tensors& saved, const Tensors& incoming, const GateScores& grads) {
  Scratch shared;
  const GateScoresPlan plan(call, shared);
  const Right weight = pack(plan.weight, plan.units, plan.features, shared);
  WeightGrads* totals = shared.take<WeightGrads>(plan.parts);
  for (int64_t part = 0; part < plan.parts; ++part) {
    totals[part] = {zero_matrix(plan.units, plan.features + kLanes, shared), zero_matrix(1, plan.units, shared), 0};
  }
  parallel(plan.parts, plan.workers, [&](int64_t part, Scratch&) {
    run_part(plan, part, weight, saved.at[0], incoming.at[0], grads, totals[part]);
  });

  for (int64_t part = 1; part < plan.parts; ++part) {
    add(totals->weight, totals[part].weight, plan.units, plan.features);
    add(totals->weight_out, totals[part].weight_out, 1, plan.units);
    totals->bias_out += totals[part].bias_out;
  }
  plan.for_each_block(grads, [&](const View& block, int64_t first, int64_t count) {
    write(block, first_rows(plan.units), count, totals->weight.from_column(first));
  });
  write(grads.weight_out, 0, plan.units, totals->weight_out.data);
  write_one(grads.bias_out, 0, 0, float(totals->bias_out));
}

}  // namespace fastmc::FASTMC_ISA
