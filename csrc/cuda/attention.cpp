// Describes a call to the kernels, and chooses which of them run.
#include "cuda/attention.h"

#include <algorithm>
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

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

void require(bool condition, const char* expectation) {
  if (!condition) throw std::invalid_argument(std::string("masked_attention: the CUDA kernels take ") + expectation);
}

PaddingMask padding_mask(const View& view, int size) {
  PaddingMask mask{nullptr, nullptr, view.stride[0], view.stride[1], size};
  if (view.rank == 1) mask.lengths = static_cast<const int64_t*>(view.data);
  if (view.rank == 2) mask.flags = static_cast<const uint8_t*>(view.data);
  return mask;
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
    problem_.causal = call.causal;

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

  void forward(const Tensors& outputs, const Tensors& saved, const Allocate& allocate) {
    problem_.output = operand(outputs.at[0]);
    problem_.weights = operand(outputs.at[1]);
    problem_.statistics = static_cast<RowStatistics*>(saved.at[0].data);
    if (query_count() == 0) return;
    const bool few_queries = problem_.queries <= (problem_.keys > kMinKeysPerSplit ? kMaxDecodeQueries : 4);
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

  // A block for each tile of each head's `rows`. Tall tiles pay only on long sequences that fill the device.
  void launch_tiled(Role usual, Role tall, int heads, int rows) {
    auto blocks = [&](Role role) { return batch_ * heads * divide_up(rows, kernels_[role].rows); };
    const bool is_long = std::min(problem_.queries, problem_.keys) >= kMinTallLength;
    const bool may_be_tall = is_long && kernels_[tall].function && !problem_.has_score_tensor();
    const Role role = may_be_tall && blocks(tall) >= blocks_to_fill_device() ? tall : usual;
    problem_.row_tiles = divisor_of(int(divide_up(rows, kernels_[role].rows)));
    problem_.grid_heads = divisor_of(heads);
    launch(kernels_[role], blocks(role), problem_, queue_);
  }

  void decode(const Allocate& allocate) {
    const Kernel& kernel = kernels_[kDecode];
    const int group = problem_.group.value;
    // A block's rows are the queries of a whole group, and a key_bias must be the same for all of them.
    if (problem_.key_bias.data && group > 1 && problem_.key_bias.stride[1] != 0) {
      std::swap(problem_.key_bias, problem_.attn_mask);
    }
    problem_.head_rows = divisor_of(problem_.queries);
    problem_.row_tiles = divisor_of(int(divide_up(group * problem_.queries, kernel.rows)));
    problem_.grid_heads = divisor_of(key_heads_);
    const int64_t blocks = batch_ * key_heads_ * problem_.row_tiles.value;
    // Twice what fills the device, so that short samples leave no multiprocessor idle for long.
    const int64_t useful = std::min(2 * blocks_to_fill_device() / blocks, divide_up(problem_.keys, kMinKeysPerSplit));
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

}  // namespace fastmc::gpu
