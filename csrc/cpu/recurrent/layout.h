// One layer of a built-in cell: its tensors and its sizes. sequences.h lays out its samples and steps, cells/ has the
// formulas, and time_loop.h takes the steps.
#pragma once

#include "common/calls.h"
#include "cpu/recurrent/cell.h"
#include "cpu/recurrent/sequences.h"

namespace fastmc::FASTMC_ISA {

// Views packed rows [R,*] as a tensor [B,R,*] whose samples overlap, each starting one row after the previous one. With
// the layouts from read_packing, the kernels then index a PackedSequence as they do a padded batch.
inline View as_batch(View rows, int64_t packed_batch) {
  if (packed_batch == 0 || !rows.present()) return rows;
  for (int i = rows.rank++; i > 0; --i) {
    rows.size[i] = rows.size[i - 1];
    rows.stride[i] = rows.stride[i - 1];
  }
  rows.size[0] = packed_batch;
  return rows;
}

// The inputs of one recurrent layer, or their gradients.
struct ScanInputs {
  const Cell& cell;
  const char* mask_name;  // for an error message
  View input, mask;
  CellWeights weights[2] = {};  // by direction
  View weight_hr[2] = {};       // of an LSTM with projections
  View gate{}, reset{}, batch_sizes{}, h0{}, c0{};
  int directions = 1;
  Precision precision{};
};

// The outputs of one recurrent layer, or their gradients.
struct ScanOutputs {
  View states, last_h, last_c;
};

// These run one layer. `saved` holds its records, and is absent in inference.
void scan_forward(const ScanInputs& call, const ScanOutputs& outputs, const View& saved);
void scan_backward(const ScanInputs& call, const View& saved, const ScanOutputs& grad_outputs, const ScanInputs& grads);

struct LayerSizes {
  explicit LayerSizes(const ScanInputs& call);

  int64_t input_size, output_size;  // The output is the hidden state, or else its product with weight_hr.
  bool is_projected;
  int64_t hidden_size, padded_size;  // the second is rounded up to whole vectors
  int64_t projection_size;           // the floats in one row's projection
};

struct ScanProblem : LayerSizes, Sequences {
  ScanProblem(const ScanInputs& call, const View& saved, bool is_backward, Scratch& scratch);

  WeightUse input_weight_use() const { return {rows, ceil_div(rows, kChunkRows), terms}; }
  WeightUse hidden_weight_use() const { return {rows, longest, terms}; }

  // These find two values in the records. With projections, each has a slot after the cell's own.
  Matrix previous_output(Matrix records) const {
    return is_projected ? records.from_column(call.cell.record_slots * padded_size) : records;
  }
  Matrix new_hidden(Matrix records) const { return previous_output(records).from_column(padded_size); }

  const ScanInputs& call;
  const int terms;                  // see matrix_unit.h
  bool needs_initial_grad = false;  // whether backward must produce the gradient of h0
};

// Allocates a cell's projections or their gradients, with one extra vector in each row, since cells read past the end.
Matrix new_projections(int64_t rows, int64_t width, Scratch& scratch);

}  // namespace fastmc::FASTMC_ISA
