#include "cpu/kernels/gate_scores.h"

#include <algorithm>

namespace fastmc::FASTMC_ISA {

GateScoresPlan::GateScoresPlan(const GateScores& call, Scratch& scratch)
    : call(call),
      batch(call.facts.size[0]),
      length(call.facts.size[1]),
      width(call.facts.size[2]),
      units(call.weight_out.size[0]),
      has_matches(call.match_keys.present()),
      features(has_matches ? 5 * width + 2 : 4 * width),
      orders(read_padding(call.mask, batch, length, "EpisodicMemory: mask", scratch)),
      workers(workers_for(double(total_kept(orders, batch)) * features * (units + 16))),
      parts(std::clamp<int64_t>(batch, 1, workers)),
      stories(deal_samples(orders, batch, parts, scratch)),
      weight(new_matrix(units, features + kLanes, scratch)),
      weight_out(gather(call.weight_out, first_rows(1), units, scratch).data) {
  for_each_block(call, [&](const View& block, int64_t first, int64_t count) {
    read(block, first_rows(units), count, weight.from_column(first));
  });
}

FactChunks::FactChunks(const GateScoresPlan& plan, int64_t part, Scratch& scratch)
    : stories(plan.stories[part]),
      question(gather(plan.call.question, stories, plan.width, scratch)),
      memory(gather(plan.call.memory, stories, plan.width, scratch)),
      facts(new_matrix(kRows, plan.width, scratch)),
      features(new_matrix(kRows, plan.features + kLanes, scratch)),
      plan_(plan),
      runs_(scratch.take<Run>(kRows)) {
  for (int k = 0; plan.has_matches && k < 2; ++k) {
    keys[k] = gather(key_plane(plan.call.match_keys, k), stories, plan.width, scratch);
  }
}

bool FactChunks::next() {
  rows = run_count_ = 0;
  while (rows < kRows && slot_ < stories.count) {
    const Positions kept = plan_.orders[stories[slot_]].kept();
    const Run run{stories[slot_], slot_, rows, kept.slice(done_, kRows - rows)};
    if (run.facts.count > 0) runs_[run_count_++] = run;
    read({plan_.call.facts, run.story}, run.facts, plan_.width, facts.from_row(rows));
    for (int64_t i = 0; i < run.facts.count; ++i) build_features(slot_, rows++);
    done_ += run.facts.count;
    if (done_ == kept.count) ++slot_, done_ = 0;
  }
  return rows > 0;
}

// Each block's last vector may spill over, so the blocks go in order.
void FactChunks::build_features(int64_t slot, int64_t row) {
  const int64_t width = plan_.width;
  const float *fact = facts[row], *probes[] = {question[slot], memory[slot]};
  float* block = features[row];
  for (const float* probe : probes) {
    for (int64_t i = 0; i < width; i += kLanes) store(block + i, load(fact + i) * load(probe + i));
    block += width;
  }
  for (const float* probe : probes) {
    for (int64_t i = 0; i < width; i += kLanes) store(block + i, abs(load(fact + i) - load(probe + i)));
    block += width;
  }
  if (!plan_.has_matches) return;
  for (int64_t i = 0; i < width; i += kLanes) store(block + i, load(fact + i));
  for (int k = 0; k < 2; ++k) block[width + k] = dot(fact, keys[k][slot], width);
}

}  // namespace fastmc::FASTMC_ISA
