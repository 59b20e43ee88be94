// A whole nn.MultiheadAttention call on a few rows, in inference:
//
//   [Q; K; V] = input W_in^T + b_in,   output = masked_attention(Q, K, V) W_out^T + b_out
//
// As three separate ops, such a call would spend most of its time in Python. It is bound by reading the weights, so one
// team shares all three stages, and each thread reads its own part of each weight.
#include <cmath>

#include "cpu/entries.h"
#include "cpu/matmul/linear.h"
#include "cpu/runtime/threads.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct Sizes {
  explicit Sizes(const SelfAttention& call)
      : batch(call.input.size[call.batch_first ? 0 : 1]),
        length(call.input.size[call.batch_first ? 1 : 0]),
        width(call.input.size[2]),
        heads(call.heads),
        rows(batch * length),
        sample_stride(call.batch_first ? length : 1),
        position_stride(call.batch_first ? 1 : batch) {}

  // Views the first `width` columns of a matrix, which has one row for each row of the input, as [B,heads,L,d].
  View as_heads(Matrix matrix) const {
    return {matrix.data,
            DType::kFloat32,
            4,
            {batch, heads, length, width / heads},
            {sample_stride * matrix.stride, width / heads, position_stride * matrix.stride, 1}};
  }

  int64_t batch, length, width, heads, rows, sample_stride, position_stride;
};

// Inverts torch's padding mask, in which True hides a key, into a key_mask, in which True keeps it.
View key_mask_from_padding(const View& padding, const Sizes& size, Scratch& scratch) {
  if (!padding.present()) return padding;
  uint8_t* keep = scratch.allocate<uint8_t>(size.rows);
  for (int64_t b = 0; b < size.batch; ++b) {
    const uint8_t* is_padding = static_cast<const uint8_t*>(padding.data) + b * padding.stride[0];
    for (int64_t t = 0; t < size.length; ++t) keep[b * size.length + t] = !is_padding[t * padding.stride[1]];
  }
  return {keep, DType::kBool, 2, {size.batch, size.length}, {size.length, 1}};
}

// Averages the attention weights over the heads. `weights` has a row for each sample, head and query.
void write_mean_of_heads(const View& result, Matrix weights, const Sizes& size) {
  const int workers = workers_for(8. * size.rows * size.heads * size.length);
  parallel(size.batch, workers, [&](int64_t b, Scratch&) {
    const Matrix sum = weights.from_row(b * size.heads * size.length);
    for (int64_t head = 1; head < size.heads; ++head) {
      add(sum, sum.from_row(head * size.length), size.length, size.length);
    }
    multiply(sum, 1.f / size.heads, size.length, size.length);
    write({result, b}, first_rows(size.length), size.length, sum);
  });
}

Matrix project(const View& weight, const View& bias, int64_t rows, Matrix inputs, Scratch& scratch) {
  const Matrix result = new_matrix(rows, weight.size[0], scratch);
  Scratch weight_scratch;
  const Linear layer(weight, bias, {rows}, weight_scratch);
  layer.apply(rows, inputs, result, layer.bias);
  return result;
}

void run(const SelfAttention& call, const Sizes& size, const AttentionOutputs& outputs) {
  Scratch scratch;
  const int64_t outer = call.input.size[0];
  const Positions inner = first_rows(call.input.size[1]);
  const Matrix rows = new_matrix(size.rows, size.width, scratch);  // the input, and later the heads' results
  for (int64_t i = 0; i < outer; ++i) read({call.input, i}, inner, size.width, rows.from_row(i * inner.count));
  const Matrix projected = project(call.in_weight, call.in_bias, size.rows, rows, scratch);

  MaskedAttention attention;
  attention.query = size.as_heads(projected);
  attention.key = size.as_heads(projected.from_column(size.width));
  attention.value = size.as_heads(projected.from_column(2 * size.width));
  attention.key_mask = key_mask_from_padding(call.padding, size, scratch);
  attention.scale = 1 / std::sqrt(double(size.width / size.heads));
  attention.causal = call.is_causal ? Causal::kTopLeft : Causal::kNone;
  attention.window_left = attention.window_right = -1;
  attention.need_weights = call.need_weights;
  const bool averages = call.need_weights && call.average_weights;
  const Matrix weights = averages ? zero_matrix(size.rows * size.heads, size.length, scratch) : Matrix{};
  const int64_t head_stride = size.length * weights.stride;
  const View head_weights{weights.data,
                          DType::kFloat32,
                          4,
                          {size.batch, size.heads, size.length, size.length},
                          {size.heads * head_stride, head_stride, weights.stride, 1}};
  forward(attention, {{size.as_heads(rows), averages ? head_weights : outputs.weights}}, {});
  if (averages) write_mean_of_heads(outputs.weights, weights, size);

  const Matrix result = project(call.out_weight, call.out_bias, size.rows, rows, scratch);
  for (int64_t i = 0; i < outer; ++i) write({outputs.output, i}, inner, size.width, result.from_row(i * inner.count));
}

}  // namespace

template <>
void forward(const SelfAttention& call, const Tensors& outputs, const Tensors&) {
  const Sizes size(call);
  // Reading a weight takes about as long as multiplying 4 rows by it.
  const double work = (size.rows + 4.) * size.width * (4 * size.width + 2 * (size.length + 8));
  with_team(workers_for(work), [&] { run(call, size, AttentionOutputs(outputs)); });
}

}  // namespace fastmc::FASTMC_ISA
