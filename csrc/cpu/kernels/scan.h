// How the recurrent ops lay out their samples and steps: gated_gru, the episodic memory, and GRU and LSTM layers.
//
// The samples are dealt into parts, as division.h decides. A part takes its samples in groups, longest first, so the
// samples still running at any step are a group's first few. A row is one kept step of one sample; a group's rows
// are numbered step by step. The input's projection and the weights' gradients are products over a chunk of steps,
// taken while its rows are in the cache. time_loop.h takes the steps themselves.
#pragma once

#include "common/calls.h"
#include "cpu/division.h"
#include "cpu/kernels/cells.h"
#include "cpu/kernels/rows.h"
#include "cpu/records.h"
#include "cpu/team.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {

// Packed rows [R,*] as a tensor [B,R,*] whose samples overlap, each starting one row after the last. With the
// positions from read_packing, the kernels then read and write a PackedSequence as they do a padded batch.
inline View as_batch(View rows, int64_t packed_batch) {
  if (packed_batch == 0 || !rows.present()) return rows;
  for (int i = rows.rank++; i > 0; --i) {
    rows.size[i] = rows.size[i - 1];
    rows.stride[i] = rows.stride[i - 1];
  }
  rows.size[0] = packed_batch;
  return rows;
}

// What the ops with a scan have in common. It holds the inputs of `call`, or their gradients, from `tensors`.
struct ScanInputs {
  ScanInputs(const GatedGRU& call, const GatedGRU& tensors)
      : input(as_batch(tensors.input, call.packed_batch)),
        gate(as_batch(tensors.gate, call.packed_batch)),
        mask(tensors.mask),
        batch_sizes(tensors.batch_sizes),
        h0(tensors.h0),
        weights{cell_weights(tensors), {}},
        cell(call.mode),
        mask_name("gated_gru: mask") {}
  ScanInputs(const Recurrent& call, const Recurrent& tensors)
      : input(as_batch(tensors.input, call.packed_batch)),
        mask(tensors.mask),
        reset(tensors.reset),
        batch_sizes(tensors.batch_sizes),
        h0(tensors.h0),
        c0(tensors.c0),
        weights{cell_weights(tensors), reverse_weights(tensors)},
        directions(call.bidirectional ? 2 : 1),
        cell(call.cell),
        mask_name(cell == Cell::kGru ? "GRU: mask" : "LSTM: mask") {}
  explicit ScanInputs(const EpisodicMemory& call)
      : input(call.facts),
        mask(call.mask),
        weights{cell_weights(call), {}},
        cell(call.variant == MemoryVariant::kDmn ? Cell::kDmn : Cell::kAgru),
        mask_name("EpisodicMemory: mask") {}

  View input, gate, mask, reset, batch_sizes, h0, c0;
  CellWeights weights[2];  // by direction
  int directions = 1;
  Cell cell;
  const char* mask_name;
};

// The same for the outputs, or their gradients.
struct ScanOutputs {
  ScanOutputs(const GatedGRU& call, const Tensors& all)
      : states(as_batch(all.at[1], call.packed_batch)), last_h(all.at[0]) {}
  ScanOutputs(const Recurrent& call, const Tensors& all)
      : states(as_batch(all.at[0], call.packed_batch)), last_h(all.at[1]), last_c(all.at[2]) {}

  View states, last_h, last_c;
};

class ScanPlan {
 public:
  static constexpr int64_t kChunkRows = 128;

  // Backward passes `replay`, to lay its rows out as forward did whatever the thread count is now.
  ScanPlan(const ScanInputs& call, const View& saved, bool replay, Scratch& scratch);

  // The records of a part's rows, or an empty matrix if none are kept.
  Matrix records(int64_t part, int direction) const;

  int64_t first_row(int64_t part) const { return first_row_[part]; }

  WeightUse use_of_input() const { return {rows, ceil_div(rows, kChunkRows)}; }
  WeightUse use_of_state() const { return {rows, longest}; }

  // Calls job() on the team, if the work is divided among one. Weights packed inside then lie in the right caches.
  template <class Job>
  void run(const Job& job) const {
    division.team > 1 ? with_team(division.team, job) : job();
  }

  const ScanInputs& call;
  int64_t batch, width, size, padded, projection, record_size, rows, longest = 0;
  int directions;
  bool needs_initial_grad = false;
  const Order* orders;
  Division division;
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

  // Calls visit(member) for each member whose state is cleared before its `step`th kept step. The reverse direction
  // crosses the start of a sequence after that sequence's first step.
  template <class Visit>
  void for_each_reset(int64_t step, Visit visit) const {
    const View& reset = plan.call.reset;
    for (int64_t member = 0; reset.data && step >= direction && member < running(step); ++member) {
      const int64_t offset = samples[member] * reset.stride[0] + position(member, step - direction) * reset.stride[1];
      if (static_cast<const uint8_t*>(reset.data)[offset]) visit(member);
    }
  }

  Chunk all_steps() const { return {0, steps, 0, first_row[steps]}; }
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
  const int64_t each = ceil_div(all.count, ceil_div(all.count, plan.division.group_size));
  Matrix records = plan.records(part, direction);
  for (int64_t first = 0; first < all.count; first += each) {
    Scratch scratch;
    const ScanGroup group(plan, all.slice(first, each), direction, scratch);
    visit(group, records);
    if (records.data) records = records.from_row(group.first_row[group.steps]);
  }
}

}  // namespace fastmc::FASTMC_ISA
