// Describes a call to the kernels, and chooses which of them run.
#include "cuda/attention.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/dropout.h"

namespace fastmc::gpu {
namespace {

constexpr double kLog2E = 1.4426950408889634;
constexpr int kBlocksPerMultiprocessor = 2;  // with fewer, a launch counts as leaving the device idle
constexpr int kMinTallLength = 512;
constexpr int kMaxSplits = 128;
// find_tile counts the rows, and a tile of up to 128 more for each sample, in 32 bits.
constexpr int kMaxSamples = 8'000'000;
static_assert(kMaxLength + (kMaxSamples + 2) * int64_t(128) <= std::numeric_limits<int>::max());

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

PaddingMask padding_mask(const View& view, int size) {
  PaddingMask mask{nullptr, nullptr, view.stride[0], view.stride[1], size};
  if (view.rank == 1) mask.lengths = static_cast<const int64_t*>(view.data);
  if (view.rank == 2) mask.flags = static_cast<const uint8_t*>(view.data);
  return mask;
}

Offsets offsets(const View& view, int64_t longest, int rows) {
  return {view.data, view.stride[0], int(std::clamp<int64_t>(longest, 0, rows)), view.dtype == DType::kInt64};
}

Tensors each_as_one_sample(Tensors tensors) {
  for (View& view : tensors.at) view = as_one_sample(view);
  return tensors;
}

class Attention {
 public:
  Attention(const MaskedAttention& call, const Queue& queue)
      : queue_(queue), batch_(call.query.size[0]), key_heads_(int(call.key.size[1])) {
    const View &query = call.query, &key = call.key;
    const int64_t width = std::max(query.size[3], call.value.size[3]);
    require(width <= kMaxWidth, "heads up to 256 wide");
    require(std::max(query.size[2], key.size[2]) <= kMaxLength, "lengths up to 10**9");
    require(std::max(query.size[1], key.size[1]) <= kMaxLength / kMaxDecodeQueries, "up to 62,500,000 heads");

    tile_dtype_ = queue.device.architecture >= 80 ? query.dtype : DType::kFloat32;
    const KernelTable& table = tile_dtype_ == DType::kFloat16    ? float16_kernels()
                               : tile_dtype_ == DType::kBFloat16 ? bfloat16_kernels()
                                                                 : fma_kernels();
    kernels_ = table[std::lower_bound(std::begin(kWidths), std::end(kWidths), width) - kWidths].data();

    problem_.heads = int(query.size[1]);
    problem_.group = divisor_of(key_heads_ ? problem_.heads / key_heads_ : 0);
    problem_.queries = int(query.size[2]);
    problem_.keys = int(key.size[2]);
    problem_.query = operand(query);
    problem_.key = operand(key);
    problem_.value = operand(call.value);
    const bool same_for_all_queries = call.attn_mask.stride[2] == 0 || problem_.queries == 1;
    (same_for_all_queries ? problem_.key_bias : problem_.attn_mask) = operand(call.attn_mask);
    problem_.query_mask = padding_mask(call.query_mask, problem_.queries);
    problem_.key_mask = padding_mask(call.key_mask, problem_.keys);
    samples_ = batch_, max_queries_ = problem_.queries, max_keys_ = problem_.keys;

    const Band band = band_of(call);
    problem_.bottom_right = band.bottom_right;
    problem_.band_right = int(std::min<int64_t>(band.right, kMaxLength));
    problem_.band_width = int(std::min<int64_t>(band.left, kMaxLength)) + 1 + problem_.band_right;

    // Only a positive factor of moderate size can wait until after the maximum, and leave -inf as it is.
    problem_.scale = float(call.scale);
    const bool adds_bias = call.attn_mask.present() && call.attn_mask.dtype != DType::kBool;
    problem_.scale_first = adds_bias || !(call.scale > 1e-30 && call.scale < 1e30);
    problem_.unit = float(problem_.scale_first ? kLog2E : kLog2E * call.scale);

    problem_.seed = static_cast<const int64_t*>(call.seed.data);
    // A probability of 1 has no cutoff, but its gain of 0 clears the few weights that the highest one lets through.
    problem_.dropout_cutoff = std::min(dropout_threshold(call.dropout_p), (1u << 24) - 1) << 8;
    problem_.dropout_gain = problem_.seed ? dropout_gain(call.dropout_p) : 1.f;
  }

  Attention(const VarlenAttn& call, const Queue& queue) : Attention(as_one_sample(call), queue) {
    samples_ = call.cu_seq_q.size[0] - 1;
    require(samples_ <= kMaxSamples, "up to 8,000,000 samples");
    problem_.samples = int(samples_);
    problem_.query_offsets = offsets(call.cu_seq_q, call.max_q, problem_.queries);
    problem_.key_offsets = offsets(call.cu_seq_k, call.max_k, problem_.keys);
    max_queries_ = problem_.query_offsets.longest, max_keys_ = problem_.key_offsets.longest;
  }

  void forward(const Tensors& outputs, const Tensors& saved, const Allocate& allocate) {
    problem_.output = operand(outputs.at[0]);
    problem_.weights = operand(outputs.at[1]);
    problem_.statistics = static_cast<RowStatistics*>(saved.at[0].data);
    if (query_count() == 0) return;
    const bool few_queries = max_queries_ <= (keys_in_reach() > kMinKeysPerSplit ? kMaxDecodeQueries : 4);
    if (few_queries && !problem_.weights.data) return decode(allocate);
    launch_tiled(kForward, kTallForward, problem_.heads, problem_.queries);
  }

  void backward(const Tensors& saved, const Tensors& output_grads, const MaskedAttention& grads,
                const Allocate& allocate) {
    problem_.statistics = static_cast<RowStatistics*>(saved.at[0].data);
    problem_.output = operand(saved.at[1]);
    problem_.output_grad = operand(output_grads.at[0]);
    problem_.weights_grad = operand(output_grads.at[1]);
    if (problem_.weights_grad.data) problem_.weights = operand(saved.at[2]);
    problem_.query_grad = operand(grads.query);
    problem_.key_grad = operand(grads.key);
    problem_.value_grad = operand(grads.value);
    problem_.mask_grad = operand(grads.attn_mask);
    const bool for_keys = problem_.key_grad.data || problem_.value_grad.data;
    if (for_keys) {
      problem_.terms = reinterpret_cast<RowTerms*>(allocate(query_count() * int64_t(sizeof(RowTerms) / sizeof(float))));
    }
    launch_tiled(kQueryGrad, kTallQueryGrad, problem_.heads, problem_.queries);
    if (for_keys) launch_tiled(kKeyGrad, kTallKeyGrad, key_heads_, problem_.keys);
  }

 private:
  static constexpr int kMaxDecodeQueries = 16;

  void require(bool condition, const char* expectation) const {
    if (!condition) throw std::invalid_argument(std::string(queue_.op) + ": the CUDA kernels take " + expectation);
  }

  // The most keys that all the queries of a sample see between them.
  int64_t keys_in_reach() const {
    return std::min(int64_t(problem_.band_width) + max_queries_ - 1, int64_t(max_keys_));
  }

  int64_t query_count() const { return batch_ * problem_.heads * problem_.queries; }
  int64_t blocks_to_fill_device() const { return kBlocksPerMultiprocessor * queue_.device.multiprocessors; }

  Operand operand(const View& view) const {
    Operand result{};
    if (!view.present()) return result;
    result.data = view.data;
    std::copy_n(view.stride, 4, result.stride);
    result.columns = int(view.size[3]);
    result.dtype = view.dtype;
    auto aligned = [&](int64_t elements) { return elements * item_size(view.dtype) % 16 == 0; };
    result.vectors = view.dtype == tile_dtype_ && view.stride[3] == 1 && aligned(view.size[3]) &&
                     reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
    for (int i = 0; i < 3; ++i) result.vectors &= view.size[i] == 1 || aligned(view.stride[i]);
    return result;
  }

  // The tiles of one head's `rows`. With offsets, these are the ones that find_tile counts.
  int64_t tile_count(int rows, int tile_rows) const {
    if (!problem_.query_offsets.data || rows == 0) return divide_up(rows, tile_rows);
    return (rows + (samples_ + 2) * (tile_rows - 1)) / tile_rows;
  }

  // Sets the grid, and returns the number of its tiles.
  int64_t lay_out_grid(int heads, int rows, int tile_rows) {
    problem_.tile_rows = divisor_of(tile_rows);
    problem_.row_tiles = divisor_of(int(tile_count(rows, tile_rows)));
    problem_.grid_heads = divisor_of(heads);
    return batch_ * heads * problem_.row_tiles.value;
  }

  // A block for each tile of each head's `rows`. Tall tiles pay only on long sequences that fill the device, and
  // within a wide window.
  void launch_tiled(Role usual, Role tall, int heads, int rows) {
    const int mean_length = std::min(problem_.queries, problem_.keys) / std::max(problem_.samples, 1);
    const bool is_long = std::min(mean_length, problem_.band_width) >= kMinTallLength;
    const bool is_tall = is_long && kernels_[tall].function && !problem_.has_score_tensor() &&
                         batch_ * heads * divide_up(rows, kernels_[tall].rows) >= blocks_to_fill_device();
    const Kernel& kernel = kernels_[is_tall ? tall : usual];
    const int64_t blocks = lay_out_grid(heads, rows, kernel.rows);
    launch(kernel, blocks, problem_, queue_);
  }

  void decode(const Allocate& allocate) {
    const Kernel& kernel = kernels_[kDecode];
    const int group = problem_.group.value;
    // A block's rows are the queries of a whole group, and a key_bias must be the same for all of them.
    if (problem_.key_bias.data && group > 1 && problem_.key_bias.stride[1] != 0) {
      std::swap(problem_.key_bias, problem_.attn_mask);
    }
    const int tile_rows = std::max(max_queries_, 1);
    problem_.group_tiles = divisor_of(int(divide_up(group * tile_rows, kernel.rows)));
    const int64_t blocks = lay_out_grid(key_heads_, problem_.queries, tile_rows) * problem_.group_tiles.value;
    const int64_t busy_blocks = std::max<int64_t>(samples_, 1) * key_heads_ * problem_.group_tiles.value;
    // Twice what fills the device, so that short samples leave no multiprocessor idle for long.
    const int64_t useful =
        std::min(2 * blocks_to_fill_device() / busy_blocks, divide_up(keys_in_reach(), kMinKeysPerSplit));
    const int splits = int(std::clamp<int64_t>(useful, 1, kMaxSplits));
    problem_.splits = divisor_of(splits);
    if (splits > 1) {
      problem_.partials = allocate(query_count() * splits * (kPartialHeader + problem_.output.columns));
    }
    launch(kernel, blocks * splits, problem_, queue_);
    if (splits > 1) launch(merge_kernel(), query_count(), problem_, queue_);
  }

  const Queue& queue_;
  const int64_t batch_;
  const int key_heads_;
  int64_t samples_;
  int max_queries_, max_keys_;  // in a sample
  DType tile_dtype_;
  const Kernel* kernels_;  // by role
  Problem problem_{};
};

}  // namespace

void attention_forward(const MaskedAttention& call, const Tensors& outputs, const Tensors& saved, const Queue& queue,
                       const Allocate& allocate) {
  Attention(call, queue).forward(outputs, saved, allocate);
}

void attention_backward(const MaskedAttention& call, const Tensors& saved, const Tensors& output_grads,
                        const MaskedAttention& grads, const Queue& queue, const Allocate& allocate) {
  Attention(call, queue).backward(saved, output_grads, grads, allocate);
}

void attention_forward(const VarlenAttn& call, const Tensors& outputs, const Tensors& saved, const Queue& queue,
                       const Allocate& allocate) {
  Attention(call, queue).forward(each_as_one_sample(outputs), saved, allocate);
}

void attention_backward(const VarlenAttn& call, const Tensors& saved, const Tensors& output_grads,
                        const VarlenAttn& grads, const Queue& queue, const Allocate& allocate) {
  // Only the statistics' address is read, so it does no harm to turn them with the output.
  Attention(call, queue)
      .backward(each_as_one_sample(saved), each_as_one_sample(output_grads), as_one_sample(grads), allocate);
}

}  // namespace fastmc::gpu
