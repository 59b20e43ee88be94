// How the recurrent ops lay out their samples and steps. It serves the built-in cells, the episodic memory and
// `scan`, for padded and packed input alike.
//
//   Part    A list of samples that one task takes. division.h decides how many parts there are.
//   Group   Samples of one part that take their steps together, so that a step is one matrix product. They are sorted
//           longest first, so the samples still active at any step are the group's first few.
//   Member  A sample's index within its group.
//   Row     One kept step of one sample. A group numbers its rows step by step, as a PackedSequence does.
//   Chunk   Consecutive steps of a group, with at most kChunkRows rows. The input projection and the weights' gradients
//           are one product for each chunk, computed while its rows are in the cache.
#pragma once

#include "cpu/runtime/division.h"
#include "cpu/runtime/records.h"
#include "cpu/runtime/team.h"
#include "cpu/runtime/threads.h"
#include "cpu/vector/prefetcher.h"
#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {

// The records that forward saves for backward, with `size` floats for each row. `tensor` is absent in inference.
struct SavedRecords {
  const View& tensor;
  int64_t size;
  bool is_backward;
};

// The padding of one call, and its division among threads.
class Sequences {
 public:
  static constexpr int64_t kChunkRows = 128;

  // It fills in the `rows` and `longest` of `work` itself. In backward, the number of parts is read from what was
  // saved. The rows are then in the order that forward gave them, even if the number of threads has changed since.
  Sequences(const SampleLayout* layouts, const View& reset, RecurrentWork work, const SavedRecords& saved,
            Scratch& scratch);

  // Returns the saved records of a part's rows, or an empty matrix if nothing is saved.
  Matrix records(int64_t part, int direction) const;

  int64_t first_row(int64_t part) const { return first_row_[part]; }

  // Calls job(), as the leader of a team if the division has one. Pack weights inside the job, so that each part of
  // them starts in the cache of the thread that will use it.
  template <class Job>
  void run(const Job& job) const {
    division.team > 1 && team_size() == 1 ? with_team(division.team, job) : job();
  }

  const SampleLayout* const layouts;
  const View& reset;
  const int64_t batch, record_size;
  const int directions;
  int64_t rows, longest = 0;  // kept steps of all the samples, and of the longest
  Division division;
  const Positions* samples;  // by part

 private:
  // The saved tensor starts with the number of parts, in a cache line of its own.
  static constexpr int64_t kHeader = kRecordLine;

  float* saved_;
  int64_t* first_row_;  // by part, then the total
};

// The steps from `begin` up to `end`, which hold `rows` rows starting at the group's row `first_row`.
struct Chunk {
  int64_t begin, end, first_row, rows;

  Share share_of(int64_t step) const { return {int(step - begin), int(end - begin)}; }
};

// Has the products that run meanwhile prefetch a chunk's saved records, if there are any.
inline void prefetch_records(Prefetcher& prefetcher, Matrix records, const Chunk& chunk) {
  if (records.data && chunk.rows) prefetcher.add_span(records.from_row(chunk.first_row), chunk.rows);
}

// One group of samples in one direction: 0 is forward in time, and 1 is reverse.
class ScanGroup {
 public:
  ScanGroup(const Sequences& sequences, Positions samples, int direction, Scratch& scratch);

  int64_t active_count(int64_t step) const { return first_row[step + 1] - first_row[step]; }

  // Returns the position in the sequence of a member's `step`th kept step.
  int64_t position(int64_t member, int64_t step) const {
    const SampleLayout& layout = layouts_[member];
    return layout.all[direction ? layout.count - 1 - step : step];
  }

  // Calls visit(member) for each member whose state is reset to zeros before its `step`th kept step. `reset` marks the
  // first step of a sequence. The reverse direction takes that step last, so it resets one step later.
  template <class Visit>
  void for_each_reset(int64_t step, Visit visit) const {
    const View& reset = sequences.reset;
    for (int64_t member = 0; reset.data && step >= direction && member < active_count(step); ++member) {
      const int64_t offset = samples[member] * reset.stride[0] + position(member, step - direction) * reset.stride[1];
      if (static_cast<const uint8_t*>(reset.data)[offset]) visit(member);
    }
  }

  // chunk_from and chunk_until return the longest chunk that starts, or ends, at the given step. It may be empty.
  Chunk all_steps() const { return {0, steps, 0, first_row[steps]}; }
  Chunk chunk_from(int64_t begin) const;
  Chunk chunk_until(int64_t end) const;

  // Calls visit(plane, position, row) for each row of the chunk. `plane` is that row's sample in a [B,T,*] tensor, and
  // `row` counts from the start of the chunk.
  template <class Visit>
  void for_each_row(const Chunk& chunk, const View& tensor, Visit visit) const {
    for (int64_t member = 0; member < active_count(chunk.begin); ++member) {
      const Plane plane(tensor, samples[member]);
      for (int64_t step = chunk.begin; step < smaller(chunk.end, layouts_[member].count); ++step) {
        visit(plane, position(member, step), first_row[step] + member - chunk.first_row);
      }
    }
  }

  // These copy the chunk's rows of a [B,T,*] tensor: `width` of its columns, from `column`.
  void read_rows(const Chunk& chunk, const View& tensor, int64_t column, int64_t width, Matrix to) const;
  void write_rows(const Chunk& chunk, const View& tensor, int64_t width, Matrix from) const;

  // Asks the cache for one share of the chunk's rows of a [B,T,*] tensor. A member's rows in a chunk are too few for
  // the hardware prefetcher, so each step of a time loop asks for its share of those that will be needed next.
  void prefetch_rows(const Chunk& chunk, const View& tensor, Share share) const;

  // Zeros `width` columns, from `column`, in the padding of a [B,T,*] tensor.
  void zero_padding(const View& tensor, int64_t column, int64_t width) const;

  const Sequences& sequences;
  const Positions samples;
  const int direction;
  const int64_t steps;
  int64_t* const first_row;  // by step, then the total

 private:
  SampleLayout* const layouts_;
};

// Calls visit(group, records) for each group of a part.
template <class Visit>
void for_each_group(const Sequences& sequences, int64_t part, int direction, Visit visit) {
  const Positions all = sequences.samples[part];
  if (all.count == 0) return;
  const int64_t each = ceil_div(all.count, ceil_div(all.count, sequences.division.group_size));
  Matrix records = sequences.records(part, direction);
  for (int64_t first = 0; first < all.count; first += each) {
    Scratch scratch;
    const ScanGroup group(sequences, all.slice(first, each), direction, scratch);
    visit(group, records);
    if (records.data) records = records.from_row(group.first_row[group.steps]);
  }
}

}  // namespace fastmc::FASTMC_ISA
