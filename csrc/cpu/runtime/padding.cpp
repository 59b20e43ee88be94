#include "cpu/runtime/padding.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace fastmc {
namespace {

int64_t count_kept(const uint8_t* flags, int64_t stride, int64_t length) {
  if (stride == 1) return length - std::count(flags, flags + length, 0);  // vectorises
  int64_t count = 0;
  for (int64_t t = 0; t < length; ++t) count += flags[t * stride] != 0;
  return count;
}

// A mask whose kept positions all come first needs no index, so the kernels can then use its rows in place.
SampleLayout layout_from_mask(const uint8_t* flags, int64_t stride, int64_t length, Scratch& scratch) {
  const int64_t count = count_kept(flags, stride, length);
  if (count_kept(flags, stride, count) == count) return {first_rows(length), count};
  int64_t* index = scratch.allocate<int64_t>(length);
  int64_t kept = 0, padded = count;
  for (int64_t t = 0; t < length; ++t) index[flags[t * stride] ? kept++ : padded++] = t;
  return {{index, 0, length}, count};
}

}  // namespace

const SampleLayout* read_padding(const View& mask, int64_t batch, int64_t length, const char* name, Scratch& scratch) {
  SampleLayout* layouts = scratch.allocate<SampleLayout>(batch);
  for (int64_t b = 0; b < batch; ++b) {
    if (mask.rank == 2 && length > 0) {
      layouts[b] = layout_from_mask(static_cast<const uint8_t*>(mask.data) + b * mask.stride[0], mask.stride[1], length,
                                    scratch);
      continue;
    }
    const int64_t count = mask.rank == 1 ? static_cast<const int64_t*>(mask.data)[b * mask.stride[0]] : length;
    if (count < 0 || count > length) {
      throw std::invalid_argument(std::string(name) + " holds the length " + std::to_string(count) +
                                  ", but lengths must be from 0 to " + std::to_string(length));
    }
    layouts[b] = {first_rows(length), count};
  }
  return layouts;
}

const SampleLayout* read_packing(const View& batch_sizes, int64_t batch, int64_t rows, Scratch& scratch) {
  const int64_t steps = batch_sizes.size[0];
  SampleLayout* layouts = scratch.allocate<SampleLayout>(batch);
  int64_t* first_row = scratch.allocate<int64_t>(steps);
  int64_t active = batch, total = 0;
  bool is_valid = batch_sizes.dtype == DType::kInt64;
  // When the batch shrinks at step t, the samples that drop out have length t. A last step of size 0 ends the rest.
  for (int64_t t = 0; is_valid && t <= steps; ++t) {
    const int64_t size = t < steps ? static_cast<const int64_t*>(batch_sizes.data)[t * batch_sizes.stride[0]] : 0;
    is_valid = size >= 0 && size <= active;
    for (; is_valid && active > size; --active) layouts[active - 1] = {{first_row, 0, t}, t};
    if (t < steps) first_row[t] = std::exchange(total, total + active);
  }
  if (!is_valid || total != rows) {
    throw std::invalid_argument("the packed data has " + std::to_string(rows) +
                                " rows, but batch_sizes must never increase and must add up to that");
  }
  return layouts;
}

const SampleLayout* read_offsets(const View& offsets, int64_t rows, int64_t longest, const char* side,
                                 Scratch& scratch) {
  const auto at = [&](int64_t i) -> int64_t {
    if (offsets.dtype == DType::kInt32) return static_cast<const int32_t*>(offsets.data)[i * offsets.stride[0]];
    return static_cast<const int64_t*>(offsets.data)[i * offsets.stride[0]];
  };
  const int64_t batch = offsets.size[0] - 1;
  SampleLayout* layouts = scratch.allocate<SampleLayout>(batch);
  int64_t end = 0, longest_found = 0;
  bool is_valid = at(0) == 0;
  for (int64_t b = 0; is_valid && b < batch; ++b) {
    const int64_t begin = std::exchange(end, at(b + 1));
    is_valid = end >= begin;
    const int64_t count = is_valid ? end - begin : 0;
    layouts[b] = {{nullptr, begin, count}, count};
    longest_found = std::max(longest_found, count);
  }
  const auto error = [&](const std::string& problem) {
    return std::invalid_argument(std::string("varlen_attn: cu_seq_") + side + problem);
  };
  if (!is_valid || end != rows) {
    throw error(" must start at 0, never decrease, and end at the " + std::to_string(rows) + " rows");
  }
  if (longest_found > longest) {
    throw error(" has a sample of " + std::to_string(longest_found) + " rows, but max_" + side + " is " +
                std::to_string(longest));
  }
  return layouts;
}

int64_t total_kept(const SampleLayout* layouts, int64_t batch) {
  int64_t total = 0;
  for (int64_t b = 0; b < batch; ++b) total += layouts[b].count;
  return total;
}

// The partition is greedy: each sample, longest first, goes to the part with the least work so far.
const Positions* partition_samples(const SampleLayout* layouts, int64_t batch, int64_t parts, Scratch& scratch) {
  Positions* lists = scratch.allocate<Positions>(parts);
  int64_t* samples_by_part = scratch.allocate<int64_t>(batch);
  int64_t* sorted = scratch.allocate<int64_t>(batch);
  int64_t* part_of = scratch.allocate<int64_t>(batch);
  int64_t* load = scratch.allocate<int64_t>(parts);
  std::iota(sorted, sorted + batch, 0);
  const auto is_longer = [&](int64_t a, int64_t b) { return layouts[a].count > layouts[b].count; };
  if (!std::is_sorted(sorted, sorted + batch, is_longer)) std::stable_sort(sorted, sorted + batch, is_longer);
  std::fill_n(load, parts, 0);
  std::fill_n(lists, parts, Positions{samples_by_part, 0, 0});
  for (int64_t i = 0; i < batch; ++i) {
    part_of[i] = std::min_element(load, load + parts) - load;
    load[part_of[i]] += layouts[sorted[i]].count + 1;
    ++lists[part_of[i]].count;
  }
  for (int64_t part = 1; part < parts; ++part) lists[part].first = lists[part - 1].first + lists[part - 1].count;
  std::fill_n(load, parts, 0);
  for (int64_t i = 0; i < batch; ++i) samples_by_part[lists[part_of[i]].first + load[part_of[i]]++] = sorted[i];
  return lists;
}

}  // namespace fastmc
