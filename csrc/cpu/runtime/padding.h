// Turns padding masks, lengths, packed sequences and offsets into one form: a list of each sample's kept positions. The
// kernels loop over those lists, so they never read padding.
#pragma once

#include <cstdint>

#include "common/view.h"
#include "cpu/runtime/scratch.h"

namespace fastmc {

// A list of `count` positions. With an `index` they are index[first], index[first + 1], ... Without one they are the
// contiguous range first, first + 1, ...
struct Positions {
  const int64_t* index = nullptr;
  int64_t first = 0, count = 0;

  int64_t operator[](int64_t i) const { return index ? index[first + i] : first + i; }

  // Returns at most `max_count` of the positions, skipping the first `begin`.
  Positions slice(int64_t begin, int64_t max_count) const {
    return {index, first + begin, max_count < count - begin ? max_count : count - begin};
  }
};

inline Positions first_rows(int64_t count) { return {nullptr, 0, count}; }

// Where one sample's kept and padded positions lie.
struct SampleLayout {
  Positions all;      // the kept positions in order, then the padded ones
  int64_t count = 0;  // of kept positions

  Positions kept() const { return all.slice(0, count); }
  Positions padded() const { return all.slice(count, all.count); }
  int64_t end() const { return count ? all[count - 1] + 1 : 0; }  // one past the last kept position
};

// Returns every sample's layout, from a bool mask [B,T], from lengths [B], or from an absent mask, which keeps all
// positions. A length out of range throws std::invalid_argument, with `name` in the message.
const SampleLayout* read_padding(const View& mask, int64_t batch, int64_t length, const char* name, Scratch& scratch);

// Returns the layouts of a PackedSequence of `rows` rows. Step t of sample b lies in row b + layout.all[t], and no
// sample has padding. Throws std::invalid_argument if `batch_sizes` does not describe those rows.
const SampleLayout* read_packing(const View& batch_sizes, int64_t batch, int64_t rows, Scratch& scratch);

// Returns the layouts of samples that lie end to end in `rows` rows, at `offsets` [B+1]. Throws std::invalid_argument
// unless the offsets cover exactly those rows, with no sample longer than `longest`. `side` is "q" or "k", and names
// the argument in the message.
const SampleLayout* read_offsets(const View& offsets, int64_t rows, int64_t longest, const char* side,
                                 Scratch& scratch);

int64_t total_kept(const SampleLayout* layouts, int64_t batch);

// Partitions the samples into `parts` lists of about equal total length. Each list is sorted longest first.
const Positions* partition_samples(const SampleLayout* layouts, int64_t batch, int64_t parts, Scratch& scratch);

}  // namespace fastmc
