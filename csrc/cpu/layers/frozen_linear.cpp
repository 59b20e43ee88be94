// y = x W^T + b for a frozen weight, and an input of one to four dimensions.
#include "cpu/entries.h"
#include "cpu/layers/row_blocks.h"
#include "cpu/matmul/linear.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Returns some rows of the input, counted over all its leading dimensions: in place if they are dense, or else copied.
Matrix read_rows(const View& input, Positions rows, Scratch& scratch) {
  const int64_t width = input.size[input.rank - 1], inner = input.rank > 1 ? input.size[input.rank - 2] : 1;
  const auto plane_of = [&](int64_t outer) {
    return input.rank == 4 ? Plane(input, outer / input.size[1], outer % input.size[1]) : Plane(input, outer);
  };
  if (rows.first % inner + rows.count <= inner) {
    return view_or_copy(plane_of(rows.first / inner), {nullptr, rows.first % inner, rows.count}, width, scratch);
  }
  const Matrix copy = new_matrix(rows.count, width, scratch);
  for (int64_t i = 0; i < rows.count; ++i) read(plane_of(rows[i] / inner), rows[i] % inner, width, copy[i]);
  return copy;
}

}  // namespace

template <>
void forward(const FrozenLinear& call, const Tensors& outputs, const Tensors&) {
  const int64_t out_features = call.weight.size[0];
  int64_t count = 1;
  for (int i = 0; i + 1 < call.input.rank; ++i) count *= call.input.size[i];
  const View& output = outputs.only();  // It is contiguous.
  const Plane all_rows(View{output.data, output.dtype, 2, {count, out_features}, {out_features, 1}});
  // Reading a weight takes about as long as multiplying 4 rows by it.
  with_team(workers_for((count + 4.) * out_features * call.weight.size[1]), [&] {
    Scratch shared_scratch;
    const Linear layer(call.weight, call.bias, {count}, shared_scratch);
    for_each_row_block(count, [&](Positions rows, Scratch& scratch) {
      const Matrix in_place = view_in_place(all_rows, rows, out_features);
      const Matrix result = in_place.data ? in_place : new_matrix(rows.count, out_features, scratch);
      layer.apply(rows.count, read_rows(call.input, rows, scratch), result, layer.bias);
      if (!in_place.data) write(all_rows, rows, out_features, result);
    });
  });
}

}  // namespace fastmc::FASTMC_ISA
