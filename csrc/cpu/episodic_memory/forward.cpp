// The forward pass of the episodic memory, which writes each pass's memory and scores. episodic_memory.h has the
// formulas.
#include "cpu/entries.h"
#include "cpu/episodic_memory/episodic_memory.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr float kPaddingScore = -1e4f;  // finite, so that a loss on the scores stays finite

void run_group(const EpisodicProblem& problem, const ScanGroup& group, const View& memories, const View& scores) {
  const int64_t length = problem.call.facts.size[1];
  Scratch scratch;
  const GroupForward group_forward(problem, group, scratch);
  float* score_row = new_matrix(1, length, scratch).data;
  Matrix memory = group_forward.question.value;
  for (int64_t index = 0; index < problem.call.passes; ++index) {
    const Matrix next = new_matrix(group_forward.sample_count, problem.hidden_size, scratch);
    Scratch pass_scratch;
    const Pass pass = group_forward.run_pass(index, memory, next, false, pass_scratch);
    memory = next;
    for (int64_t member = 0; member < group_forward.sample_count; ++member) {
      const Positions kept = group_forward.kept(member);
      for (int64_t t = 0; t < length; t += kLanes) store(score_row + t, splat(kPaddingScore));
      for (int64_t t = 0; t < kept.count; ++t) score_row[kept[t]] = pass.scores[member][t];
      write({scores, group.samples[member]}, index, length, score_row);
      write({memories, group.samples[member]}, index, problem.hidden_size, memory[member]);
    }
  }
}

}  // namespace

template <>
void forward(const EpisodicMemory& call, const Tensors& output_list, const Tensors&) {
  const EpisodicMemoryOutputs outputs(output_list);
  Scratch shared_scratch;
  const EpisodicProblem problem(call, shared_scratch);
  problem.scan.run([&] {
    Scratch scratch;
    problem.prepare_layers(scratch);
    parallel(problem.scan.division.parts, problem.scan.division.workers, [&](int64_t part, Scratch&) {
      for_each_group(problem.scan, part, 0, [&](const ScanGroup& group, Matrix) {
        run_group(problem, group, outputs.memories, outputs.logits);
      });
    });
  });
}

}  // namespace fastmc::FASTMC_ISA
