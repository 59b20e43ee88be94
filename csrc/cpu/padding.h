// Padding masks as lists of positions, so that no kernel ever touches padding.
#pragma once

#include <cstdint>

#include "common/view.h"
#include "cpu/scratch.h"

namespace fastmc {

// `count` positions: index[first...], or first, first + 1, ... when there is no index.
struct Positions {
  const int64_t* index = nullptr;
  int64_t first = 0, count = 0;

  int64_t operator[](int64_t i) const { return index ? index[first + i] : first + i; }

  // Up to `most` of them, starting with the `begin`th.
  Positions slice(int64_t begin, int64_t most) const {
    return {index, first + begin, most < count - begin ? most : count - begin};
  }
};

inline Positions first_rows(int64_t count) { return {nullptr, 0, count}; }

// One sample's positions: the kept ones in order, then the padded ones.
struct Order {
  Positions all;
  int64_t count = 0;  // of kept positions

  Positions kept() const { return all.slice(0, count); }
  Positions padded() const { return all.slice(count, all.count); }
  int64_t end() const { return count ? all[count - 1] + 1 : 0; }
};

// Every sample's Order. Throws std::invalid_argument, naming the mask, for a length out of range.
const Order* read_padding(const View& mask, int64_t batch, int64_t length, const char* name, Scratch& scratch);

// The same for a PackedSequence of `rows` rows, whose sample b has its step t in row b + positions[t]. None of its
// samples has padding. Throws std::invalid_argument if `batch_sizes` does not describe those rows.
const Order* read_packing(const View& batch_sizes, int64_t batch, int64_t rows, Scratch& scratch);

// The same for samples that lie end to end in `rows` rows, at `offsets` [B+1]. `side` is "q" or "k". Throws
// std::invalid_argument unless the offsets cut up exactly those rows, into samples of at most `longest`.
const Order* read_offsets(const View& offsets, int64_t rows, int64_t longest, const char* side, Scratch& scratch);

int64_t total_kept(const Order* orders, int64_t batch);

// The samples dealt into `parts` lists of about equal total length, each list longest first.
const Positions* deal_samples(const Order* orders, int64_t batch, int64_t parts, Scratch& scratch);

}  // namespace fastmc
