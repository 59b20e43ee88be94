#include "cpu/kernels/entries.h"
#include "cpu/kernels/episodic_memory.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr float kPaddingScore = -1e4f;

void run_group(const EpisodesPlan& plan, const ScanGroup& group, const View& memories, const View& scores) {
  const int64_t length = plan.call.facts.size[1];
  Scratch scratch;
  const Episodes episodes(plan, group, scratch);
  float* padded = new_matrix(1, length, scratch).data;
  Matrix memory = episodes.question.value;
  for (int64_t index = 0; index < plan.call.passes; ++index) {
    const Matrix next = new_matrix(episodes.stories, plan.size, scratch);
    Scratch temporary;
    const Pass pass = episodes.run_pass(index, memory, next, false, temporary);
    memory = next;
    for (int64_t story = 0; story < episodes.stories; ++story) {
      const Positions kept = episodes.kept(story);
      for (int64_t t = 0; t < length; t += kLanes) store(padded + t, splat(kPaddingScore));
      for (int64_t t = 0; t < kept.count; ++t) padded[kept[t]] = pass.scores[story][t];
      write({scores, group.samples[story]}, index, length, padded);
      write({memories, group.samples[story]}, index, plan.size, memory[story]);
    }
  }
}

}  // namespace

template <>
void forward(const EpisodicMemory& call, const Tensors& output_list, const Tensors&) {
  const EpisodicMemoryOutputs outputs(output_list);
  Scratch shared;
  const EpisodesPlan plan(call, shared);
  plan.scan.run([&] {
    Scratch scratch;
    plan.prepare_layers(scratch);
    parallel(plan.scan.division.parts, plan.scan.division.workers, [&](int64_t part, Scratch&) {
      for_each_group(plan.scan, part, 0,
                     [&](const ScanGroup& group, Matrix) { run_group(plan, group, outputs.memories, outputs.logits); });
    });
  });
}

}  // namespace fastmc::FASTMC_ISA
