#include "cpu/recurrent/layout.h"

#include <algorithm>
#include <stdexcept>

namespace fastmc::FASTMC_ISA {

ScanProblem::ScanProblem(const ScanInputs& call, const View& saved, bool is_backward, Scratch& scratch)
    : call(call),
      batch(call.input.size[0]),
      input_size(call.input.size[2]),
      hidden_size(call.weights[0].weight_hh.size[1]),
      padded_size(round_to_vectors(hidden_size)),
      projection_size(call.weights[0].weight_hh.size[0]),
      directions(call.directions),
      saved_(static_cast<float*>(saved.data)) {
  record_size = call.cell.record_slots * padded_size;
  layouts = call.batch_sizes.present() ? read_packing(call.batch_sizes, batch, call.input.size[1], scratch)
                                       : read_padding(call.mask, batch, call.input.size[1], call.mask_name, scratch);
  rows = total_kept(layouts, batch);
  for (int64_t b = 0; b < batch; ++b) longest = std::max(longest, layouts[b].count);
  if (is_backward || saved.present()) {
    // A saved-tensor hook can return any tensor, so check that this one is safe to index.
    const bool fits = saved.dtype == DType::kFloat32 && saved.stride[0] == 1 &&
                      saved.size[0] >= kHeader + directions * rows * record_size;
    if (!fits || (is_backward && !(saved_[0] >= 1 && saved_[0] <= float(batch + 1)))) {
      throw std::invalid_argument("fastmc: the tensor saved for a recurrent op's backward pass has been altered");
    }
  }
  division = divide_recurrence({batch, directions, rows, longest, projection_size, input_size, hidden_size},
                               is_backward ? int64_t(saved_[0]) : 0);
  const int64_t parts = division.parts;
  if (saved_ && !is_backward) saved_[0] = float(parts);
  samples = partition_samples(layouts, batch, parts, scratch);
  first_row_ = scratch.allocate<int64_t>(parts + 1);
  first_row_[0] = 0;
  for (int64_t part = 0; part < parts; ++part) {
    first_row_[part + 1] = first_row_[part];
    for (int64_t i = 0; i < samples[part].count; ++i) first_row_[part + 1] += layouts[samples[part][i]].count;
  }
}

Matrix ScanProblem::records(int64_t part, int direction) const {
  if (!saved_) return {};
  return Matrix{saved_ + kHeader, record_size}.from_row(direction * first_row_[division.parts] + first_row_[part]);
}

ScanGroup::ScanGroup(const ScanProblem& problem, Positions samples, int direction, Scratch& scratch)
    : problem(problem),
      samples(samples),
      direction(direction),
      steps(problem.layouts[samples[0]].count),
      first_row(scratch.allocate<int64_t>(steps + 1)),
      layouts_(scratch.allocate<SampleLayout>(samples.count)) {
  for (int64_t member = 0; member < samples.count; ++member) layouts_[member] = problem.layouts[samples[member]];
  first_row[0] = 0;
  for (int64_t step = 0, members = samples.count; step < steps; ++step) {
    while (layouts_[members - 1].count <= step) --members;
    first_row[step + 1] = first_row[step] + members;
  }
}

Chunk ScanGroup::chunk_from(int64_t begin) const {
  int64_t end = begin + 1;
  while (end < steps && first_row[end + 1] - first_row[begin] <= problem.kChunkRows) ++end;
  return {begin, end, first_row[begin], first_row[end] - first_row[begin]};
}

Chunk ScanGroup::chunk_until(int64_t end) const {
  int64_t begin = end - 1;
  while (begin > 0 && first_row[end] - first_row[begin - 1] <= problem.kChunkRows) --begin;
  return {begin, end, first_row[begin], first_row[end] - first_row[begin]};
}

void ScanGroup::read_inputs(const Chunk& chunk, Matrix to) const {
  const int64_t width = problem.input_size;
  for_each_row(chunk, problem.call.input,
               [=](const Plane& input, int64_t position, int64_t row) { read(input, position, width, to[row]); });
}

void ScanGroup::zero_padding(const View& tensor, int64_t column, int64_t width) const {
  for (int64_t member = 0; member < samples.count; ++member) {
    write_zeros(Plane(tensor, samples[member]).from_column(column), layouts_[member].padded(), width);
  }
}

Matrix new_projections(int64_t rows, int64_t width, Scratch& scratch) {
  const Matrix matrix = new_matrix(rows, width + kLanes, scratch);
  // The extra lanes are copied into the saved records, so they are zeroed to make the records' bits repeatable.
  for (int64_t row = 0; row < rows; ++row) store(matrix[row] + round_to_vectors(width), Vec{});
  return matrix;
}

}  // namespace fastmc::FASTMC_ISA
