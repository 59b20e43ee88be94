#include "cpu/recurrent/sequences.h"

#include <algorithm>
#include <stdexcept>

namespace fastmc::FASTMC_ISA {

Sequences::Sequences(const SampleLayout* layouts, const View& reset, RecurrentWork work, const SavedRecords& records,
                     Scratch& scratch)
    : layouts(layouts),
      reset(reset),
      batch(work.batch),
      record_size(records.size),
      directions(int(work.directions)),
      saved_(static_cast<float*>(records.tensor.data)) {
  rows = total_kept(layouts, batch);
  for (int64_t b = 0; b < batch; ++b) longest = std::max(longest, layouts[b].count);
  const auto& [saved, size, is_backward] = records;
  if (is_backward || saved.present()) {
    // A saved-tensor hook can return any tensor, so check that this one is safe to index.
    const bool fits =
        saved.dtype == DType::kFloat32 && saved.stride[0] == 1 && saved.size[0] >= kHeader + directions * rows * size;
    if (!fits || (is_backward && !(saved_[0] >= 1 && saved_[0] <= float(batch + 1)))) {
      throw std::invalid_argument("fastmc: the tensor saved for a recurrent op's backward pass has been altered");
    }
  }
  work.rows = rows, work.longest = longest;
  division = divide_recurrence(work, is_backward ? int64_t(saved_[0]) : 0);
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

Matrix Sequences::records(int64_t part, int direction) const {
  if (!saved_) return {};
  return Matrix{saved_ + kHeader, record_size}.from_row((directions > 1 ? direction : 0) * first_row_[division.parts] +
                                                        first_row_[part]);
}

ScanGroup::ScanGroup(const Sequences& sequences, Positions samples, int direction, Scratch& scratch)
    : sequences(sequences),
      samples(samples),
      direction(direction),
      steps(sequences.layouts[samples[0]].count),
      first_row(scratch.allocate<int64_t>(steps + 1)),
      layouts_(scratch.allocate<SampleLayout>(samples.count)) {
  for (int64_t member = 0; member < samples.count; ++member) layouts_[member] = sequences.layouts[samples[member]];
  first_row[0] = 0;
  for (int64_t step = 0, members = samples.count; step < steps; ++step) {
    while (layouts_[members - 1].count <= step) --members;
    first_row[step + 1] = first_row[step] + members;
  }
}

Chunk ScanGroup::chunk_from(int64_t begin) const {
  int64_t end = smaller(begin + 1, steps);
  while (end < steps && first_row[end + 1] - first_row[begin] <= sequences.kChunkRows) ++end;
  return {begin, end, first_row[begin], first_row[end] - first_row[begin]};
}

Chunk ScanGroup::chunk_until(int64_t end) const {
  int64_t begin = end - (end > 0);
  while (begin > 0 && first_row[end] - first_row[begin - 1] <= sequences.kChunkRows) --begin;
  return {begin, end, first_row[begin], first_row[end] - first_row[begin]};
}

void ScanGroup::read_rows(const Chunk& chunk, const View& tensor, int64_t column, int64_t width, Matrix to) const {
  for_each_row(chunk, tensor, [=](const Plane& plane, int64_t position, int64_t row) {
    read(plane.from_column(column), position, width, to[row]);
  });
}

void ScanGroup::write_rows(const Chunk& chunk, const View& tensor, int64_t width, Matrix from) const {
  for_each_row(chunk, tensor,
               [=](const Plane& plane, int64_t position, int64_t row) { write(plane, position, width, from[row]); });
}

void ScanGroup::prefetch_rows(const Chunk& chunk, const View& tensor, Share share) const {
  constexpr int64_t kLongestRow = 1024;  // bytes; the hardware finds the rest of a longer row by itself
  if (!tensor.data || chunk.rows == 0 || tensor.stride[2] != 1) return;
  const int64_t members = active_count(chunk.begin), bytes = tensor.size[2] * item_size(tensor.dtype);
  if (bytes > kLongestRow) return;
  for (int64_t member = share.begin(members), last = share.end(members); member < last; ++member) {
    const Plane plane(tensor, samples[member]);
    for (int64_t step = chunk.begin; step < smaller(chunk.end, layouts_[member].count); ++step) {
      const char* const row = plane.row(position(member, step));
      for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte, 0, 2);
    }
  }
}

void ScanGroup::zero_padding(const View& tensor, int64_t column, int64_t width) const {
  for (int64_t member = 0; member < samples.count; ++member) {
    write_zeros(Plane(tensor, samples[member]).from_column(column), layouts_[member].padded(), width);
  }
}

}  // namespace fastmc::FASTMC_ISA
