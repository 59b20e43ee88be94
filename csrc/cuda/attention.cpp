// Turns a call into the kernels' `Params`, chooses which kernels run, and sizes their grids.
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
constexpr int kBlocksPerMultiprocessor = 2;  // a grid with fewer is taken to leave part of the device idle
constexpr int kMinTallLength = 512;          // of both sequences and of the window, for the tall kernels
constexpr int kMaxSplits = 128;
// The decode kernel takes up to this many queries for each sample. The higher limit holds if the keys can be split.
constexpr int kMaxDecodeQueries = 16, kMaxUnsplitDecodeQueries = 4;
// find_varlen_tile adds up to 128 rows for each sample to the real rows, and the total must fit in 32 bits.
constexpr int kMaxSamples = 8'000'000;
static_assert(kMaxLength + (kMaxSamples + 2) * int64_t(128) <= std::numeric_limits<int>::max());

// Positions in the list of saved tensors.
enum { kSavedStatistics, kSavedOutput, kSavedWeights };

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

PaddingMask padding_mask(const View& view, int size) {
  PaddingMask mask{nullptr, nullptr, view.stride[0], view.stride[1], size};
  if (view.rank == 1) mask.lengths = static_cast<const int64_t*>(view.data);
  if (view.rank == 2) mask.flags = static_cast<const uint8_t*>(view.data);
  return mask;
}

Offsets offsets(const View& view, int64_t max_length, int rows) {
  return {view.data, view.stride[0], int(std::clamp<int64_t>(max_length, 0, rows)), view.dtype == DType::kInt64};
}

// Views each variable-length tensor [rows,heads,d] as [1,heads,rows,d].
Tensors each_as_one_sample(Tensors tensors) {
  for (View& view : tensors.at) view = as_one_sample(view);
  return tensors;
}

// Prepares and launches one forward or backward pass.
class AttentionPass {
 public:
  AttentionPass(const MaskedAttention& call, const LaunchContext& context)
      : context_(context), batch_(call.query.size[0]), key_heads_(int(call.key.size[1])) {
    const View &query = call.query, &key = call.key;
    const int64_t width = std::max(query.size[3], call.value.size[3]);
    require(width <= kMaxWidth, "heads up to 256 wide");
    require(std::max(query.size[2], key.size[2]) <= kMaxLength, "lengths up to 10**9");
    require(std::max(query.size[1], key.size[1]) <= kMaxLength / kMaxDecodeQueries, "up to 62,500,000 heads");

    // Before sm_80, every dtype runs on the float32 FMA kernels.
    tile_dtype_ = context.device.architecture >= 80 ? query.dtype : DType::kFloat32;
    const KernelTable& table = tile_dtype_ == DType::kFloat16    ? float16_kernels()
                               : tile_dtype_ == DType::kBFloat16 ? bfloat16_kernels()
                                                                 : fma_kernels();
    kernels_ = table[std::lower_bound(std::begin(kWidths), std::end(kWidths), width) - kWidths].data();

    params_.heads = int(query.size[1]);
    params_.group = divisor_of(key_heads_ ? params_.heads / key_heads_ : 0);
    params_.queries = int(query.size[2]);
    params_.keys = int(key.size[2]);
    params_.query = operand(query);
    params_.key = operand(key);
    params_.value = operand(call.value);
    const bool same_for_all_queries = call.attn_mask.stride[2] == 0 || params_.queries == 1;
    (same_for_all_queries ? params_.key_bias : params_.attn_mask) = operand(call.attn_mask);
    params_.query_mask = padding_mask(call.query_mask, params_.queries);
    params_.key_mask = padding_mask(call.key_mask, params_.keys);
    samples_ = batch_, max_queries_ = params_.queries, max_keys_ = params_.keys;

    const Band band = band_of(call);
    params_.bottom_right = band.bottom_right;
    params_.band_right = int(std::min<int64_t>(band.right, kMaxLength));
    params_.band_width = int(std::min<int64_t>(band.left, kMaxLength)) + 1 + params_.band_right;

    // The scale can be applied after the row maximum only if it is positive and of moderate size, so that -inf stays
    // -inf, and only if no bias is added to the scaled scores.
    params_.scale = float(call.scale);
    const bool adds_bias = call.attn_mask.present() && call.attn_mask.dtype != DType::kBool;
    params_.scale_before_max = adds_bias || !(call.scale > 1e-30 && call.scale < 1e30);
    params_.exp2_scale = float(params_.scale_before_max ? kLog2E : kLog2E * call.scale);

    params_.seed = static_cast<const int64_t*>(call.seed.data);
    // A probability of 1 would need a cutoff of 2^32. It gets the highest cutoff that fits, and its gain of 0 clears
    // the few weights that survive.
    params_.dropout_cutoff = std::min(dropout_threshold(call.dropout_p), (1u << 24) - 1) << 8;
    params_.dropout_gain = params_.seed ? dropout_gain(call.dropout_p) : 1.f;
  }

  AttentionPass(const VarlenAttn& call, const LaunchContext& context) : AttentionPass(as_one_sample(call), context) {
    samples_ = call.cu_seq_q.size[0] - 1;
    require(samples_ <= kMaxSamples, "up to 8,000,000 samples");
    params_.samples = int(samples_);
    params_.query_offsets = offsets(call.cu_seq_q, call.max_q, params_.queries);
    params_.key_offsets = offsets(call.cu_seq_k, call.max_k, params_.keys);
    max_queries_ = params_.query_offsets.max_length, max_keys_ = params_.key_offsets.max_length;
  }

  void forward(const AttentionOutputs& outputs, const Tensors& saved, const Allocate& allocate) {
    params_.output = operand(outputs.output);
    params_.weights = operand(outputs.weights);
    params_.statistics = static_cast<RowStatistics*>(saved.at[kSavedStatistics].data);
    if (query_count() == 0) return;
    const bool few_queries =
        max_queries_ <= (max_visible_keys() > kMinKeysPerSplit ? kMaxDecodeQueries : kMaxUnsplitDecodeQueries);
    if (few_queries && !params_.weights.data) return decode(allocate);
    launch_tiled(kForward, kTallForward, params_.heads, params_.queries);
  }

  void backward(const Tensors& saved, const AttentionOutputs& output_grads, const MaskedAttention& grads,
                const Allocate& allocate) {
    params_.statistics = static_cast<RowStatistics*>(saved.at[kSavedStatistics].data);
    params_.output = operand(saved.at[kSavedOutput]);
    params_.output_grad = operand(output_grads.output);
    params_.weights_grad = operand(output_grads.weights);
    if (params_.weights_grad.data) params_.weights = operand(saved.at[kSavedWeights]);
    params_.query_grad = operand(grads.query);
    params_.key_grad = operand(grads.key);
    params_.value_grad = operand(grads.value);
    params_.mask_grad = operand(grads.attn_mask);
    const bool needs_key_grad_kernel = params_.key_grad.data || params_.value_grad.data;
    if (needs_key_grad_kernel) {
      params_.backward_statistics = reinterpret_cast<BackwardStatistics*>(
          allocate(query_count() * int64_t(sizeof(BackwardStatistics) / sizeof(float))));
    }
    // This kernel runs even if the queries need no gradient, because it writes the row statistics for the next one.
    launch_tiled(kQueryGrad, kTallQueryGrad, params_.heads, params_.queries);
    if (needs_key_grad_kernel) launch_tiled(kKeyGrad, kTallKeyGrad, key_heads_, params_.keys);
  }

 private:
  void require(bool condition, const char* expectation) const {
    if (!condition) throw std::invalid_argument(std::string(context_.op) + ": the CUDA kernels take " + expectation);
  }

  // Returns an upper bound on the number of keys that one sample's queries can see, taken together.
  int64_t max_visible_keys() const {
    return std::min(int64_t(params_.band_width) + max_queries_ - 1, int64_t(max_keys_));
  }

  int64_t query_count() const { return batch_ * params_.heads * params_.queries; }
  int64_t blocks_to_fill_device() const { return kBlocksPerMultiprocessor * context_.device.multiprocessors; }

  Operand operand(const View& view) const {
    Operand result{};
    if (!view.present()) return result;
    result.data = view.data;
    std::copy_n(view.stride, 4, result.stride);
    result.columns = int(view.size[3]);
    result.dtype = view.dtype;
    auto aligned = [&](int64_t elements) { return elements * item_size(view.dtype) % 16 == 0; };
    result.vectorised = view.dtype == tile_dtype_ && view.stride[3] == 1 && aligned(view.size[3]) &&
                        reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
    for (int i = 0; i < 3; ++i) result.vectorised &= view.size[i] == 1 || aligned(view.stride[i]);
    return result;
  }

  // Returns the number of tiles for one head. With variable lengths, it includes find_varlen_tile's spare tiles.
  int64_t tile_count(int rows, int tile_rows) const {
    if (!params_.query_offsets.data || rows == 0) return divide_up(rows, tile_rows);
    return (rows + (samples_ + 2) * (tile_rows - 1)) / tile_rows;
  }

  // Stores the grid's layout in the parameters, and returns its total number of tiles.
  int64_t lay_out_grid(int heads, int rows, int tile_rows) {
    params_.tile_rows = divisor_of(tile_rows);
    params_.tiles_per_head = divisor_of(int(tile_count(rows, tile_rows)));
    params_.grid_heads = divisor_of(heads);
    return batch_ * heads * params_.tiles_per_head.value;
  }

  // Launches one block for each tile of each head's `rows`. Tall tiles are expected to pay only on long sequences with
  // a large window, and only if there are still enough of them to fill the device.
  void launch_tiled(Role regular, Role tall, int heads, int rows) {
    const int mean_length = std::min(params_.queries, params_.keys) / std::max(params_.samples, 1);
    const bool is_long = std::min(mean_length, params_.band_width) >= kMinTallLength;
    const bool is_tall = is_long && kernels_[tall].function && !params_.has_score_tensor() &&
                         batch_ * heads * divide_up(rows, kernels_[tall].rows) >= blocks_to_fill_device();
    const Kernel& kernel = kernels_[is_tall ? tall : regular];
    const int64_t blocks = lay_out_grid(heads, rows, kernel.rows);
    launch(kernel, blocks, params_, context_);
  }

  void decode(const Allocate& allocate) {
    const Kernel& kernel = kernels_[kDecode];
    const int group = params_.group.value;
    // A block's rows are the queries of a whole group of heads. A key_bias that differs between those heads is
    // therefore read as a full mask.
    if (params_.key_bias.data && group > 1 && params_.key_bias.stride[1] != 0) {
      std::swap(params_.key_bias, params_.attn_mask);
    }
    const int tile_rows = std::max(max_queries_, 1);
    params_.group_tiles = divisor_of(int(divide_up(group * tile_rows, kernel.rows)));
    const int64_t blocks = lay_out_grid(key_heads_, params_.queries, tile_rows) * params_.group_tiles.value;
    const int64_t blocks_per_split = std::max<int64_t>(samples_, 1) * key_heads_ * params_.group_tiles.value;
    // Aim for twice the blocks that fill the device, so that short samples leave no multiprocessor idle for long.
    const int64_t useful_splits =
        std::min(2 * blocks_to_fill_device() / blocks_per_split, divide_up(max_visible_keys(), kMinKeysPerSplit));
    const int splits = int(std::clamp<int64_t>(useful_splits, 1, kMaxSplits));
    params_.splits = divisor_of(splits);
    if (splits > 1) {
      params_.partials = allocate(query_count() * splits * (kPartialHeader + params_.output.columns));
    }
    launch(kernel, blocks * splits, params_, context_);
    if (splits > 1) launch(merge_kernel(), query_count(), params_, context_);
  }

  const LaunchContext& context_;
  const int64_t batch_;
  const int key_heads_;
  int64_t samples_;
  int max_queries_, max_keys_;  // in a sample
  DType tile_dtype_;            // of the tiles in shared memory
  const Kernel* kernels_;       // the kernels for this dtype and width, indexed by Role
  Params params_{};
};

}  // namespace

void attention_forward(const MaskedAttention& call, const Tensors& outputs, const Tensors& saved,
                       const LaunchContext& context, const Allocate& allocate) {
  AttentionPass(call, context).forward(AttentionOutputs(outputs), saved, allocate);
}

void attention_backward(const MaskedAttention& call, const Tensors& saved, const Tensors& output_grads,
                        const MaskedAttention& grads, const LaunchContext& context, const Allocate& allocate) {
  AttentionPass(call, context).backward(saved, AttentionOutputs(output_grads), grads, allocate);
}

void attention_forward(const VarlenAttn& call, const Tensors& outputs, const Tensors& saved,
                       const LaunchContext& context, const Allocate& allocate) {
  AttentionPass(call, context).forward(as_one_sample(AttentionOutputs(outputs)), saved, allocate);
}

void attention_backward(const VarlenAttn& call, const Tensors& saved, const Tensors& output_grads,
                        const VarlenAttn& grads, const LaunchContext& context, const Allocate& allocate) {
  // each_as_one_sample also permutes the view of the statistics. That is harmless, as only their address is used.
  AttentionPass(call, context)
      .backward(each_as_one_sample(saved), as_one_sample(AttentionOutputs(output_grads)), as_one_sample(grads),
                allocate);
}

}  // namespace fastmc::gpu
