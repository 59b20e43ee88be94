// A whole TransformerEncoderLayer in inference. With attend(x) = masked_attention(x W_in^T + b_in) W_out^T + b_out, and
// feed(x) = linear2(activation(linear1(x))):
//
//   x = norm1(x + attend(x)),   x = norm2(x + feed(x))
//   x = x + attend(norm1(x)),   x = x + feed(norm2(x))        with norm_first
//
// The rows lie sample by sample. All that follows the attention runs on one block of rows while that is in the cache.
#include <stdexcept>

#include "cpu/entries.h"
#include "cpu/layers/row_blocks.h"
#include "cpu/matmul/linear.h"
#include "cpu/vector/more_maths.h"

namespace fastmc::FASTMC_ISA {
namespace {

// The call's `weights` hold a weight and a bias for each of these.
enum Part { kIn, kOut, kLinear1, kLinear2, kNorm1, kNorm2, kPartCount };

class LayerNorm {
 public:
  LayerNorm(const View& weight, const View& bias, double eps, Scratch& scratch)
      : width_(weight.size[0]),
        weight_(gather(weight, first_rows(1), width_, scratch).data),
        bias_(gather(bias, first_rows(1), width_, scratch).data),
        eps_(float(eps)) {}

  void apply(int64_t rows, Matrix from, Matrix to) const {
    for (int64_t row = 0; row < rows; ++row) {
      const float* x = from[row];
      float* y = to[row];
      const float mean = sum_row(x, width_) / width_;
      for (int64_t i = 0; i < width_; i += kLanes) store(y + i, load(x + i) - mean);
      const float scale = 1 / std::sqrt(dot(y, y, width_) / width_ + eps_);
      for (int64_t i = 0; i < width_; i += kLanes)
        store(y + i, load(y + i) * scale * load(weight_ + i) + load(bias_ + i));
    }
  }

 private:
  int64_t width_;
  const float *weight_, *bias_;
  float eps_;
};

// The positions that the layer computes: all of them, or with skips_padding the kept ones.
struct Rows {
  Rows(const EncoderLayer& call, Scratch& scratch)
      : batch(call.input.size[call.batch_first ? 0 : 1]),
        length(call.input.size[call.batch_first ? 1 : 0]),
        offsets(scratch.allocate<int64_t>(batch + 1)),
        places(scratch.allocate<int64_t>(batch * length)),
        keep(scratch.allocate<uint8_t>(batch * length)) {
    const auto* padding = static_cast<const uint8_t*>(call.padding.data);
    int64_t skipped = batch * length;
    for (int64_t b = 0; b < batch; ++b) {
      offsets[b] = count;
      for (int64_t t = 0; t < length; ++t) {
        keep[b * length + t] = !padding || !padding[b * call.padding.stride[0] + t * call.padding.stride[1]];
        places[keep[b * length + t] || !call.skips_padding ? count++ : --skipped] =
            call.batch_first ? b * length + t : t * batch + b;
      }
    }
    offsets[batch] = count;
  }

  const int64_t batch, length;
  int64_t* const offsets;  // of each sample's rows
  int64_t* const places;  // each row's place in the input's first two dimensions, and then those of the skipped padding
  uint8_t* const keep;    // [batch, length]
  int64_t count = 0;
};

// `projected` holds the queries, keys and values side by side.
void attend(const EncoderLayer& call, const Rows& rows, Matrix projected, Matrix result) {
  const int64_t width = call.input.size[2], head_width = width / call.heads;
  const auto fill = [&](auto& attention, auto view_of) {
    attention.query = view_of(projected);
    attention.key = view_of(projected.from_column(width));
    attention.value = view_of(projected.from_column(2 * width));
    attention.scale = 1 / std::sqrt(double(head_width));
    attention.window_left = -1, attention.window_right = call.is_causal ? 0 : -1;
    attention.precision = call.precision;
    forward(attention, {{view_of(result)}}, {});
  };
  if (call.skips_padding) {
    VarlenAttn attention;
    attention.cu_seq_q = attention.cu_seq_k = {rows.offsets, DType::kInt64, 1, {rows.batch + 1}, {1}};
    attention.max_q = attention.max_k = rows.length;
    return fill(attention, [&](Matrix x) {
      return View{x.data, DType::kFloat32, 3, {rows.count, call.heads, head_width}, {x.stride, head_width, 1}};
    });
  }
  MaskedAttention attention;
  attention.key_mask = {rows.keep, DType::kBool, 2, {rows.batch, rows.length}, {rows.length, 1}};
  attention.align = Causal::kTopLeft;
  fill(attention, [&](Matrix x) {
    return View{x.data,
                DType::kFloat32,
                4,
                {rows.batch, call.heads, rows.length, head_width},
                {rows.length * x.stride, head_width, x.stride, 1}};
  });
}

// Each thread takes the columns that it has just computed.
void activate(bool is_gelu, int64_t rows, int64_t width, Matrix x) {
  for_each_share(shares_for_cells(rows, width), [=](Share share) {
    const Positions columns = share_of_columns(share, width);
    for (int64_t row = 0; row < rows; ++row) {
      float* const values = x[row] + columns.first;
      for (int64_t i = 0; i < columns.count; i += kLanes) {
        store(values + i, is_gelu ? gelu(load(values + i)) : max(Vec{}, load(values + i)));
      }
    }
  });
}

// Both `input` and `output` are contiguous, so each is a matrix of rows.
Plane as_rows(const View& x) { return View{x.data, x.dtype, 2, {x.size[0] * x.size[1], x.size[2]}, {x.size[2], 1}}; }

void run(const EncoderLayer& call, const Rows& rows, const View& output) {
  Scratch shared_scratch;
  const int64_t width = call.input.size[2], inner_width = call.weights[2 * kLinear1].size[0];
  const auto linear = [&](Part part) {
    return Linear(call.weights[2 * part], call.weights[2 * part + 1], {rows.count}, shared_scratch);
  };
  const auto norm = [&](Part part, double eps) {
    return LayerNorm(call.weights[2 * part], call.weights[2 * part + 1], eps, shared_scratch);
  };
  const Linear in = linear(kIn), out = linear(kOut), linear1 = linear(kLinear1), linear2 = linear(kLinear2);
  const LayerNorm norm1 = norm(kNorm1, call.first_eps), norm2 = norm(kNorm2, call.second_eps);
  const Matrix projected = new_matrix(rows.count, 3 * width, shared_scratch),
               attended = new_matrix(rows.count, width, shared_scratch);
  const auto places = [&](Positions block) { return Positions{rows.places, block.first, block.count}; };

  for_each_row_block(rows.count, [&](Positions block, Scratch& scratch) {
    const Matrix x = gather(as_rows(call.input), places(block), width, scratch);
    if (call.norm_first) norm1.apply(block.count, x, x);
    in.apply(block.count, x, projected.from_row(block.first), in.bias);
  });
  attend(call, rows, projected, attended);
  for_each_row_block(rows.count, [&](Positions block, Scratch& scratch) {
    const Matrix x = gather(as_rows(call.input), places(block), width, scratch),
                 change = new_matrix(block.count, width, scratch);
    const Matrix hidden = new_matrix(block.count, inner_width, scratch);
    out.apply(block.count, attended.from_row(block.first), change, out.bias);
    add(x, change, block.count, width);
    call.norm_first ? norm2.apply(block.count, x, change) : norm1.apply(block.count, x, x);
    linear1.apply(block.count, call.norm_first ? change : x, hidden, linear1.bias);
    activate(call.is_gelu, block.count, inner_width, hidden);
    linear2.apply(block.count, hidden, change, linear2.bias);
    add(x, change, block.count, width);
    if (!call.norm_first) norm2.apply(block.count, x, x);
    write(as_rows(output), places(block), width, x);
  });
  write_zeros(as_rows(output), {rows.places, rows.count, rows.batch * rows.length - rows.count}, width);
}

}  // namespace

template <>
void forward(const EncoderLayer& call, const Tensors& outputs, const Tensors&) {
  if (call.weights.size() != 2 * kPartCount) throw std::invalid_argument("fastmc: an encoder layer lacks weights");
  Scratch scratch;
  const Rows rows(call, scratch);
  const double width = double(call.input.size[2]), inner_width = double(call.weights[2 * kLinear1].size[0]);
  const double work = (rows.count + 4.) * width * (4 * width + 2 * inner_width + 2 * rows.length);
  with_team(workers_for(work), [&] { run(call, rows, outputs.only()); });
}

}  // namespace fastmc::FASTMC_ISA
