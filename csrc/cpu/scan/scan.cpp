// The `scan` op, which interprets the code of a traced cell (see runtime/scan_code.h). It has the groups, chunks,
// threads and weights of the built-in cells. Forward and backward are two programs for the same interpreter, and
// backward takes the chunks and their steps from last to first.
#include <algorithm>

#include "cpu/entries.h"
#include "cpu/matmul/linear.h"
#include "cpu/recurrent/sequences.h"
#include "cpu/runtime/matrix_unit.h"
#include "cpu/scan/row_operations.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kTileFloats = 4096;  // The tile space has as many rows as fit in this.

// The tensors that a program reads and writes, besides the call's operands.
struct Ends {
  const View &outputs, &first_state, &last_state;  // In backward these are gradients, and the states change places.
  const Views& written;                            // the operands' gradients
};

class Interpreter {
 public:
  Interpreter(const CompiledScan& call, const Ends& ends, const View& saved, bool is_backward, Scratch& scratch)
      : call_(call),
        ends_(ends),
        is_backward_(is_backward),
        header_(*static_cast<const ScanHeader*>(call.code.data)),
        instructions_(reinterpret_cast<const ScanInstruction*>(&header_ + 1)),
        lists_(reinterpret_cast<const int32_t*>(end_of(kFinish))),
        sequences_(read_padding(call.mask, call.state.size[0], call.steps, "scan: mask", scratch), call.reset,
                   {call.state.size[0], 1, 0, 0, header_.projection_size, header_.input_size, header_.hidden_size},
                   {saved, header_.widths[kRecordSpace], is_backward}, scratch) {}

  void run() {
    sequences_.run([&] {
      Scratch scratch;
      const int64_t parts = sequences_.division.parts;
      prepare_weights(scratch);
      shared_ = {zero_matrix(1, header_.widths[kSharedSpace], scratch).data, 0};
      totals_ = zero_matrix(parts, header_.widths[kSumSpace], scratch);
      for_each_instruction(kStart, [&](const ScanInstruction& instruction) { start(instruction); });
      parallel(parts, sequences_.division.workers, [&](int64_t part, Scratch&) {
        for_each_backward_layer([&](const LinearBackward& layer) { layer.start_part(part); });
        for_each_group(sequences_, part, call_.reverse,
                       [&](const ScanGroup& group, Matrix records) { run_group(group, part, records); });
      });
      for_each_backward_layer([](const LinearBackward& layer) { layer.write_gradients(); });
      for (int64_t part = 1; part < parts; ++part) add(totals_, totals_.from_row(part), 1, header_.widths[kSumSpace]);
      for_each_instruction(kFinish, [&](const ScanInstruction& instruction) {
        write(ends_.written[instruction.index], 0, instruction.width, totals_[0] + instruction.a.column);
      });
    });
  }

 private:
  // Where a section runs.
  struct Place {
    const ScanGroup& group;
    const Chunk& chunk;
    int64_t part, rows, step;
    Spaces spaces;
  };

  const ScanInstruction* begin_of(ScanSection section) const { return instructions_ + header_.section_starts[section]; }
  const ScanInstruction* end_of(ScanSection section) const {
    return instructions_ + header_.section_starts[section + 1];
  }

  template <class Visit>
  void for_each_instruction(ScanSection section, Visit visit) const {
    std::for_each(begin_of(section), end_of(section), visit);
  }

  template <class Visit>
  void for_each_backward_layer(Visit visit) const {
    for (size_t index = 0; is_backward_ && index < call_.operands.size(); ++index) {
      if (is_prepared_[index]) visit(backward_layers_[index]);
    }
  }

  void prepare_weights(Scratch& scratch) {
    const size_t count = call_.operands.size();
    layers_ = scratch.allocate<Linear>(count), backward_layers_ = scratch.allocate<LinearBackward>(count);
    std::fill_n(is_prepared_ = scratch.allocate<bool>(count), count, false);
    const int terms = terms_for_recurrence(call_.precision, sequences_.batch, call_.state.size[1]);
    for (const ScanSection section : {kStep, kBefore, kAfter}) {
      const WeightUse use{sequences_.rows,
                          section == kStep ? sequences_.longest : ceil_div(sequences_.rows, sequences_.kChunkRows),
                          terms};
      for_each_instruction(section, [&](const ScanInstruction& instruction) {
        const bool has_weight = !is_row_operation(instruction) && instruction.operation < ScanOperation::read;
        if (!has_weight || std::exchange(is_prepared_[instruction.index], true)) return;
        const View& weight = call_.operands[instruction.index];
        if (is_backward_) {
          backward_layers_[instruction.index] = {weight, ends_.written[instruction.index], {},
                                                 use,    sequences_.division.parts,        scratch};
        } else {
          layers_[instruction.index] = {weight, {}, use, scratch};
        }
      });
    }
  }

  void start(const ScanInstruction& instruction) const {
    if (is_row_operation(instruction)) {
      Spaces spaces;
      spaces.at[kSharedSpace] = shared_;
      return run_row_operations(&instruction, &instruction + 1, spaces, 1, lists_);
    }
    float* const to = shared_[0] + instruction.result.column;
    if (instruction.operation == ScanOperation::read)
      return read(call_.operands[instruction.index], 0, instruction.width, to);
    for (int64_t i = 0; i < instruction.width; ++i) std::memcpy(to + i, &instruction.index, sizeof(float));
  }

  void run_group(const ScanGroup& group, int64_t part, Matrix records) const {
    Scratch scratch;
    const int64_t state_width = call_.state.size[1], sum_width = header_.widths[kSumSpace];
    Spaces spaces;
    spaces.at[kSharedSpace] = shared_;
    const Matrix members = spaces.at[kMemberSpace] =
        new_matrix(group.samples.count, header_.widths[kMemberSpace], scratch);
    spaces.at[kChunkSpace] =
        new_matrix(smaller(sequences_.kChunkRows, group.first_row[group.steps]), header_.widths[kChunkSpace], scratch);
    // Each thread of a team has its own sums. They start again with each chunk, so that small terms are not rounded
    // away.
    const Matrix sums = spaces.at[kSumSpace] = zero_matrix(team_size(), sum_width, scratch);
    const auto reset = [&](int64_t t) {
      group.for_each_reset(t, [&](int64_t m) { write_zeros(members, {nullptr, m, 1}, state_width); });
    };

    read(ends_.first_state, group.samples, state_width, members);
    for (Chunk chunk{group.steps, 0, 0, 0}; is_backward_ ? chunk.begin > 0 : chunk.end < group.steps;) {
      chunk = is_backward_ ? group.chunk_until(chunk.begin) : group.chunk_from(chunk.end);
      if (records.data) spaces.at[kRecordSpace] = records.from_row(chunk.first_row);
      run_section(kBefore, {group, chunk, part, chunk.rows, 0, spaces});
      const Chunk next = is_backward_ ? group.chunk_until(chunk.begin) : group.chunk_from(chunk.end);
      Prefetcher prefetcher;
      prefetch_records(prefetcher, records, next);
      for (int64_t i = chunk.begin; i < chunk.end; ++i) {
        prefetch(kAfter, group, chunk, chunk.share_of(i));
        prefetch(kBefore, group, next, chunk.share_of(i));
        const int64_t t = is_backward_ ? chunk.begin + chunk.end - 1 - i : i;
        Place place{group, chunk, part, group.active_count(t), t, spaces};
        for (const ScanSpace space : {kChunkSpace, kRecordSpace}) {
          place.spaces.at[space] = spaces.at[space].from_row(group.first_row[t] - chunk.first_row);
        }
        if (!is_backward_) reset(t);
        run_section(kStep, place);
        if (is_backward_) reset(t);
      }
      run_section(kAfter, {group, chunk, part, chunk.rows, 0, spaces});
      add_column_sums(sums, team_size(), sum_width, totals_[part]);
      write_zeros(sums, first_rows(team_size()), sum_width);
    }
    write(ends_.last_state, group.samples, state_width, members);
    for_each_instruction(kAfter, [&](const ScanInstruction& instruction) {
      if (instruction.operation == ScanOperation::write)
        group.zero_padding(target_of(instruction), 0, instruction.width);
    });
  }

  const View& target_of(const ScanInstruction& instruction) const {
    return instruction.index == kScanOutputs ? ends_.outputs : ends_.written[instruction.index];
  }

  const View& source_of(const ScanInstruction& instruction) const {
    return instruction.index == kScanOutputs ? ends_.outputs : call_.operands[instruction.index];
  }

  // Prefetches a share of the tensors' rows that a section will read or write for `chunk`.
  void prefetch(ScanSection section, const ScanGroup& group, const Chunk& chunk, Share share) const {
    for_each_instruction(section, [&](const ScanInstruction& instruction) {
      if (instruction.operation == ScanOperation::read) group.prefetch_rows(chunk, source_of(instruction), share);
      if (instruction.operation == ScanOperation::write) group.prefetch_rows(chunk, target_of(instruction), share);
    });
  }

  void run_section(ScanSection section, const Place& place) const {
    for (const ScanInstruction *next = begin_of(section), *const end = end_of(section); next < end;) {
      if (!is_row_operation(*next)) {
        run_on_all_rows(*next++, place);
        continue;
      }
      const ScanInstruction* const first = std::exchange(next, std::find_if_not(next, end, is_row_operation));
      run_in_tiles(first, next, place);
    }
  }

  // Runs a series of row operations on a few rows at a time, so that what they pass to each other stays in the L1
  // cache.
  void run_in_tiles(const ScanInstruction* begin, const ScanInstruction* end, const Place& place) const {
    const int64_t tile_width = header_.widths[kTileSpace], tile_rows = std::max<int64_t>(1, kTileFloats / tile_width);
    for_each_share(shares_for_cells(place.rows, header_.projection_size), [&](Share share) {
      Scratch scratch;
      Spaces spaces = place.spaces;
      spaces.at[kTileSpace] = new_matrix(tile_rows, tile_width, scratch);
      spaces.at[kSumSpace] = spaces.at[kSumSpace].from_row(share.index);
      for (int64_t row = share.begin(place.rows), last = share.end(place.rows); row < last; row += tile_rows) {
        for (const ScanSpace space : {kMemberSpace, kChunkSpace, kRecordSpace})
          spaces.at[space] = place.spaces.at[space].from_row(row);
        run_row_operations(begin, end, spaces, smaller(tile_rows, last - row), lists_);
      }
    });
  }

  void run_on_all_rows(const ScanInstruction& instruction, const Place& place) const {
    const Matrix result = place.spaces[instruction.result], a = place.spaces[instruction.a],
                 b = place.spaces[instruction.b];
    const int32_t index = instruction.index;
    switch (instruction.operation) {
      case ScanOperation::product:
        return layers_[index].apply(place.rows, a, result, b, place.step);
      case ScanOperation::input_grad:
        return backward_layers_[index].input_gradient(place.rows, a, result, b, place.step);
      case ScanOperation::weight_grad:
        return backward_layers_[index].accumulate(place.part, place.rows, a, b);
      case ScanOperation::read:
        return place.group.read_rows(place.chunk, source_of(instruction), 0, instruction.width, result);
      default:
        return place.group.write_rows(place.chunk, target_of(instruction), instruction.width, a);
    }
  }

  const CompiledScan& call_;
  const Ends ends_;
  const bool is_backward_;
  const ScanHeader& header_;
  const ScanInstruction* const instructions_;
  const int32_t* const lists_;
  const Sequences sequences_;
  // These three have an entry for each operand.
  Linear* layers_;
  LinearBackward* backward_layers_;
  bool* is_prepared_;
  Matrix shared_, totals_;  // the second has each part's sums
};

}  // namespace

template <>
void forward(const CompiledScan& call, const Tensors& outputs, const Tensors& saved) {
  Scratch scratch;
  Interpreter(call, {outputs.at[0], call.state, outputs.at[1], call.operands}, saved.only(), false, scratch).run();
}

template <>
void backward(const CompiledScan& call, const Tensors& saved, const Tensors& grad_outputs, const CompiledScan& grads) {
  Scratch scratch;
  Interpreter(call, {grad_outputs.at[0], grad_outputs.at[1], grads.state, grads.operands}, saved.only(), true, scratch)
      .run();
}

}  // namespace fastmc::FASTMC_ISA
