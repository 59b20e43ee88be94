#include "cpu/kernels/scan.h"

#include <algorithm>
#include <stdexcept>

namespace fastmc::FASTMC_ISA {

ScanPlan::ScanPlan(const ScanInputs& call, const View& saved, bool replay, Scratch& scratch)
    : call(call),
      batch(call.input.size[0]),
      width(call.input.size[2]),
      size(call.weights[0].weight_hh.size[1]),
      padded(whole_vectors(size)),
      projection(call.weights[0].weight_hh.size[0]),
      directions(call.directions),
      saved_(static_cast<float*>(saved.data)) {
  with_cell(call.cell, [&](auto cell) { record_size = decltype(cell)::kSlots * padded; });
  orders = call.batch_sizes.present() ? read_packing(call.batch_sizes, batch, call.input.size[1], scratch)
                                      : read_padding(call.mask, batch, call.input.size[1], call.mask_name, scratch);
  rows = total_kept(orders, batch);
  for (int64_t b = 0; b < batch; ++b) longest = std::max(longest, orders[b].count);
  if (replay || saved.present()) {
    // A hook on saved tensors can hand back anything.
    const bool fits = saved.dtype == DType::kFloat32 && saved.stride[0] == 1 &&
                      saved.size[0] >= kHeader + directions * rows * record_size;
    if (!fits || (replay && !(saved_[0] >= 1 && saved_[0] <= float(batch + 1)))) {
      throw std::invalid_argument("fastmc: the tensor saved for a recurrent op's backward pass has been altered");
    }
  }
  division =
      divide_recurrence({batch, directions, rows, longest, projection, width, size}, replay ? int64_t(saved_[0]) : 0);
  const int64_t parts = division.parts;
  if (saved_ && !replay) saved_[0] = float(parts);
  samples = deal_samples(orders, batch, parts, scratch);
  first_row_ = scratch.take<int64_t>(parts + 1);
  first_row_[0] = 0;
  for (int64_t part = 0; part < parts; ++part) {
    first_row_[part + 1] = first_row_[part];
    for (int64_t i = 0; i < samples[part].count; ++i) first_row_[part + 1] += orders[samples[part][i]].count;
  }
}

Matrix ScanPlan::records(int64_t part, int direction) const {
  if (!saved_) return {};
  return Matrix{saved_ + kHeader, record_size}.from_row(direction * first_row_[division.parts] + first_row_[part]);
}

ScanGroup::ScanGroup(const ScanPlan& plan, Positions samples, int direction, Scratch& scratch)
    : plan(plan),
      samples(samples),
      direction(direction),
      steps(plan.orders[samples[0]].count),
      first_row(scratch.take<int64_t>(steps + 1)),
      orders_(scratch.take<Order>(samples.count)) {
  for (int64_t member = 0; member < samples.count; ++member) orders_[member] = plan.orders[samples[member]];
  first_row[0] = 0;
  for (int64_t step = 0, members = samples.count; step < steps; ++step) {
    while (orders_[members - 1].count <= step) --members;
    first_row[step + 1] = first_row[step] + members;
  }
}

Chunk ScanGroup::chunk_from(int64_t begin) const {
  int64_t end = begin + 1;
  while (end < steps && first_row[end + 1] - first_row[begin] <= plan.kChunkRows) ++end;
  return {begin, end, first_row[begin], first_row[end] - first_row[begin]};
}

Chunk ScanGroup::chunk_until(int64_t end) const {
  int64_t begin = end - 1;
  while (begin > 0 && first_row[end] - first_row[begin - 1] <= plan.kChunkRows) --begin;
  return {begin, end, first_row[begin], first_row[end] - first_row[begin]};
}

void ScanGroup::read_inputs(const Chunk& chunk, Matrix to) const {
  const int64_t width = plan.width;
  for_each_row(chunk, plan.call.input,
               [=](const Plane& input, int64_t position, int64_t row) { read(input, position, width, to[row]); });
}

void ScanGroup::zero_padding(const View& tensor, int64_t column, int64_t width) const {
  for (int64_t member = 0; member < samples.count; ++member) {
    write_zeros(Plane(tensor, samples[member]).from_column(column), orders_[member].padded(), width);
  }
}

Matrix new_projections(int64_t rows, int64_t width, Scratch& scratch) {
  const Matrix matrix = new_matrix(rows, width + kLanes, scratch);
  // What lies past the end reaches the records, whose bits must repeat.
  for (int64_t row = 0; row < rows; ++row) store(matrix[row] + whole_vectors(width), Vec{});
  return matrix;
}

}  // namespace fastmc::FASTMC_ISA
