// The forward pass of bi-attention, which writes the outputs of each chunk. bi_attention.h has the formulas.
#include <initializer_list>

#include "cpu/bi_attention/bi_attention.h"
#include "cpu/entries.h"

namespace fastmc::FASTMC_ISA {
namespace {

// An output of this size is written with non-temporal stores. It would only evict everything else from the cache, and
// bypassing the cache saves reading each line before writing it.
constexpr int64_t kStreamingBytes = 12 << 20;

bool should_stream(const View& output) {
  const int64_t row_bytes = 4 * output.size[2];
  return output.dtype == DType::kFloat32 && output.size[0] * output.size[1] * row_bytes >= kStreamingBytes &&
         row_bytes % 64 == 0 && reinterpret_cast<uintptr_t>(output.data) % 64 == 0;
}

// Writes one row of the concatenated output, [c; c2q; c * c2q; c * q2c].
FASTMC_INLINE void concatenate(const float* context, const float* c2q, const float* q2c, int64_t width, float* row) {
  const auto write_block = [=](float* part, auto value) {
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) store(part + i, value(i));
    if (i < width) store(part + i, value(i, width - i), width - i);
  };
  write_block(row, [=](int64_t i, auto... count) { return load(context + i, count...); });
  write_block(row + width, [=](int64_t i, auto... count) { return load(c2q + i, count...); });
  write_block(row + 2 * width,
              [=](int64_t i, auto... count) { return load(context + i, count...) * load(c2q + i, count...); });
  write_block(row + 3 * width,
              [=](int64_t i, auto... count) { return load(context + i, count...) * load(q2c + i, count...); });
}

void write_chunk(const BiAttentionSample& sample, const BiAttentionChunk& chunk, const BiAttentionOutputs& outputs) {
  Scratch scratch;
  const BiAttention& call = sample.problem.call;
  const int64_t width = sample.width;
  const bool streaming = call.concat && should_stream(outputs.concatenated);
  const Plane output(outputs.concatenated, sample.index);
  const Matrix c2q = new_matrix(sample.kBlockRows, width, scratch);
  Matrix q2c = new_matrix(sample.kBlockRows, width, scratch);
  float* row = scratch.allocate<float>(4 * width + kLanes);

  for (int64_t first = 0; first < chunk.rows.count; first += sample.kBlockRows) {
    const Positions rows = chunk.rows.slice(first, sample.kBlockRows);
    sample.attend(chunk, first, rows.count, c2q, q2c);
    write_tile({outputs.weights, sample.index}, rows, sample.query_layout.kept(), sample.problem.query_length,
               chunk.weights.from_column(first));
    if (!call.concat) {
      write({outputs.c2q, sample.index}, rows, width, c2q);
      write({outputs.q2c, sample.index}, rows, width, q2c);
      continue;
    }
    for (int64_t r = 0; r < rows.count; ++r) {
      float* target = reinterpret_cast<float*>(output.row(rows[r]));
      const bool writes_in_place = output.has_float_rows() && !streaming;
      concatenate(chunk.context[first + r], c2q[r], q2c[r], width, writes_in_place ? target : row);
      if (streaming) {
        for (int64_t i = 0; i < 4 * width; i += kLanes) stream(target + i, load(row + i));
      } else if (!writes_in_place) {
        write(output, rows[r], 4 * width, row);
      }
    }
  }
  if (streaming) end_streaming();
}

}  // namespace

template <>
void forward(const BiAttention& call, const Tensors& output_list, const Tensors&) {
  const BiAttentionOutputs outputs(call, output_list);
  Scratch shared_scratch;
  const BiAttentionProblem problem(call, shared_scratch);
  parallel(problem.batch, problem.workers, [&](int64_t b, Scratch& scratch) {
    Prefetcher prefetcher;
    if (b + 1 < problem.batch) prefetcher.add({call.context, b + 1}, problem.rows(b + 1), problem.width);
    const BiAttentionSample sample(problem, b, scratch);
    sample.for_each_chunk([&](const BiAttentionChunk& chunk, int64_t) { write_chunk(sample, chunk, outputs); });
    for (const View* tensor : {&outputs.concatenated, &outputs.c2q, &outputs.q2c, &outputs.weights}) {
      sample.zero_skipped(*tensor, tensor->size[2]);
    }
  });
}

}  // namespace fastmc::FASTMC_ISA
