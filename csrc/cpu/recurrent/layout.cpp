#include "cpu/recurrent/layout.h"

#include "cpu/runtime/matrix_unit.h"

namespace fastmc::FASTMC_ISA {
namespace {

const SampleLayout* read_layouts(const ScanInputs& call, Scratch& scratch) {
  const int64_t batch = call.input.size[0], length = call.input.size[1];
  return call.batch_sizes.present() ? read_packing(call.batch_sizes, batch, length, scratch)
                                    : read_padding(call.mask, batch, length, call.mask_name, scratch);
}

}  // namespace

LayerSizes::LayerSizes(const ScanInputs& call)
    : input_size(call.input.size[2]),
      output_size(call.weights[0].weight_hh.size[1]),
      is_projected(call.weight_hr[0].present()),
      hidden_size(is_projected ? call.weight_hr[0].size[1] : output_size),
      padded_size(round_to_vectors(hidden_size)),
      projection_size(call.weights[0].weight_hh.size[0]) {}

ScanProblem::ScanProblem(const ScanInputs& call, const View& saved, bool is_backward, Scratch& scratch)
    : LayerSizes(call),
      Sequences(read_layouts(call, scratch), call.reset,
                {call.input.size[0], call.directions, 0, 0, projection_size, input_size, output_size},
                {saved, (call.cell.record_slots + (is_projected ? 2 : 0)) * padded_size, is_backward}, scratch),
      call(call),
      terms(terms_for_recurrence(call.precision, batch, hidden_size)) {}

Matrix new_projections(int64_t rows, int64_t width, Scratch& scratch) {
  const Matrix matrix = new_matrix(rows, width + kLanes, scratch);
  // The extra lanes are copied into the saved records, so they are zeroed to make the records' bits repeatable.
  for (int64_t row = 0; row < rows; ++row) store(matrix[row] + round_to_vectors(width), Vec{});
  return matrix;
}

}  // namespace fastmc::FASTMC_ISA
