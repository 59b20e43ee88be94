// The time loop around a cell, shared by gated_gru, the episodic memory and the GRU and LSTM layers.
//
// Samples never interact, so they are dealt into one part for each thread and no thread waits for
// another. A part takes its samples in groups, longest first, so the samples still running at any
// step are a group's first few. A row is one kept step of one sample; a group's rows are numbered
// step by step. The input's projection and the weights' gradients are products over a chunk of
// steps, taken while its rows are in the cache.
#pragma once

#include "common/calls.h"
#include "cpu/kernels/cells.h"
#include "cpu/kernels/rows.h"
#include "cpu/records.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {

// What the ops with a scan have in common. It holds a call's inputs, or their gradients.
struct ScanInputs {
  explicit ScanInputs(const GatedGRU& call)
      : input(call.input),
        gate(call.gate),
        mask(call.mask),
        h0(call.h0),
        weights{cell_weights(call), {}},
        cell(call.mode),
        mask_name("gated_gru: mask") {}
  explicit ScanInputs(const Recurrent& call)
      : input(call.input),
        mask(call.mask),
        h0(call.h0),
        c0(call.c0),
        weights{cell_weights(call), reverse_weights(call)},
        directions(call.bidirectional ? 2 : 1),
        cell(call.cell),
        mask_name(cell == Cell::kGru ? "GRU: mask" : "LSTM: mask") {}
  explicit ScanInputs(const EpisodicMemory& call)
      : input(call.facts),
        mask(call.mask),
        weights{cell_weights(call), {}},
        cell(call.variant == MemoryVariant::kDmn ? Cell::kDmn : Cell::kAgru),
        mask_name("EpisodicMemory: mask") {}

  View input, gate, mask, h0, c0;
  CellWeights weights[2];  // by direction
  int directions = 1;
  Cell cell;
  const char* mask_name;
};

// The same for the outputs, or their gradients.
struct ScanOutputs {
  ScanOutputs(const GatedGRU&, const Tensors& all) : states(all.at[1]), last_h(all.at[0]) {}
  ScanOutputs(const Recurrent&, const Tensors& all) : states(all.at[0]), last_h(all.at[1]), last_c(all.at[2]) {}

  View states, last_h, last_c;
};

class ScanPlan {
 public:
  static constexpr int64_t kChunkRows = 128;

  // Backward passes `replay`, to lay its rows out as forward did whatever the thread count is now.
  ScanPlan(const ScanInputs& call, const View& saved, bool replay, Scratch& scratch);

  // The records of a part's rows, or an empty matrix if none are kept.
  Matrix records(int64_t part, int direction) const;

  const ScanInputs& call;
  int64_t batch, width, size, padded, projection, record_size, group_size, rows;
  int directions, workers;
  const Order* orders;
  int64_t parts;
  const Positions* samples;  // by part

 private:
  // The saved tensor starts with the number of parts, in a cache line of its own.
  static constexpr int64_t kHeader = kRecordLine;

  float* saved_;
  int64_t* first_row_;  // by part, then the total
};

// Whole steps from `begin` to `end`, which hold `rows` rows from `first_row`.
struct Chunk {
  int64_t begin, end, first_row, rows;
};

class ScanGroup {
 public:
  ScanGroup(const ScanPlan& plan, Positions samples, int direction, Scratch& scratch);

  int64_t running(int64_t step) const { return first_row[step + 1] - first_row[step]; }

  // Where in the sequence a member's `step`th kept step lies.
  int64_t position(int64_t member, int64_t step) const {
    const Order& order = orders_[member];
    return order.all[direction ? order.count - 1 - step : step];
  }

  Chunk chunk_from(int64_t begin) const;
  Chunk chunk_until(int64_t end) const;

  // Calls visit(plane, position, row within the chunk) for each row, on a [B,T,*] tensor.
  template <class Visit>
  void for_each_row(const Chunk& chunk, const View& tensor, Visit visit) const {
    for (int64_t member = 0; member < running(chunk.begin); ++member) {
      const Plane plane(tensor, samples[member]);
      for (int64_t step = chunk.begin; step < smaller(chunk.end, orders_[member].count); ++step) {
        visit(plane, position(member, step), first_row[step] + member - chunk.first_row);
      }
    }
  }

  void read_inputs(const Chunk& chunk, Matrix to) const;

  // Zeros `width` columns, from `column`, in the padding of a [B,T,*] tensor.
  void zero_padding(const View& tensor, int64_t column, int64_t width) const;

  const ScanPlan& plan;
  const Positions samples;
  const int direction;
  const int64_t steps;
  int64_t* const first_row;  // by step, then the total

 private:
  Order* const orders_;
};

// Room for a cell's projections, or their gradients. Cells read up to a vector past the end.
Matrix new_projections(int64_t rows, int64_t width, Scratch& scratch);

// Calls visit(group, records) for each group of a part.
template <class Visit>
void for_each_group(const ScanPlan& plan, int64_t part, int direction, Visit visit) {
  const Positions all = plan.samples[part];
  if (all.count == 0) return;
  const int64_t each = ceil_div(all.count, ceil_div(all.count, plan.group_size));
  Matrix records = plan.records(part, direction);
  for (int64_t first = 0; first < all.count; first += each) {
    Scratch scratch;
    const ScanGroup group(plan, all.slice(first, each), direction, scratch);
    visit(group, records);
    if (records.data) records = records.from_row(group.first_row[group.steps]);
  }
}

}  // namespace fastmc::FASTMC_ISA
