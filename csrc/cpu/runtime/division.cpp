#include "cpu/runtime/division.h"

#include <algorithm>

#include "cpu/runtime/team.h"
#include "cpu/runtime/threads.h"

namespace fastmc {
namespace {

// Reading a weight from the L2 cache takes about as long as multiplying this many rows by it.
constexpr double kRowsPerRead = 4;
// A cell's sigmoids and tanhs cost about this many multiply-adds for each row of the weights.
constexpr double kCellWork = 32;
// A smaller share costs more in synchronisation, and in moving results between cores, than it saves.
constexpr double kMinWorkPerShare = 1.2e5;
// This many floats of weights fit in the L2 cache beside the activations. The smallest L2 cache assumed is 512 KB.
constexpr int64_t kL2WeightFloats = 100'000;
// A weight of up to this many floats (1 MB) stays in the L2 cache or close to it.
constexpr int64_t kMiddlingWeightFloats = 1 << 18;
// With fewer rows than this, a thread spends more time reading the weights, or clearing and adding its partial sums of
// their gradients, than it spends multiplying.
constexpr int64_t kEnoughRows = 64;

int shares_for(double work) { return int(std::clamp<double>(work / kMinWorkPerShare, 1, team_size())); }

}  // namespace

Division divide_recurrence(const RecurrentWork& work, int64_t forward_parts) {
  const double hh_elements = double(work.projection_size) * work.hidden_size,
               ih_elements = double(work.projection_size) * work.input_size;
  const double arithmetic = work.rows * (hh_elements + ih_elements + kCellWork * work.projection_size);
  const int threads =
      workers_for(work.directions * (arithmetic + kRowsPerRead * (work.longest * hh_elements + ih_elements)));
  const double rows_per_step = double(work.rows) / std::max<int64_t>(1, work.longest);
  const bool has_large_weight = exceeds_cache(int64_t(hh_elements));

  Division division;
  division.group_size = has_large_weight ? kEnoughRows : 24;
  // Compare the speed-up that each division can reach. By samples, it is bounded by the longest sample, which one
  // thread must take alone. By hidden units, it is bounded by the work in one step.
  const double speedup_by_samples = std::min<double>(threads, rows_per_step * work.directions);
  const double speedup_by_team =
      std::min<double>(threads, hh_elements * (rows_per_step + kRowsPerRead) / kMinWorkPerShare);
  // Over a long call, threads that never wait make up for each reading a middling weight whole.
  const bool is_long = work.rows >= 4 * kEnoughRows * threads;
  const int64_t enough_per_step = is_long && hh_elements <= kMiddlingWeightFloats ? kEnoughRows / 4 : kEnoughRows;
  const bool has_few_rows = work.rows * work.directions < kEnoughRows * threads ||
                            (exceeds_cache(int64_t(hh_elements / 2)) && rows_per_step < enough_per_step * threads);
  const bool wants_team = speedup_by_team > 1.25 * speedup_by_samples ||
                          (has_few_rows && speedup_by_team >= std::min(2., speedup_by_samples));
  if (threads > 1 && forward_parts <= 1 && wants_team) {
    division.team = std::max(2, int(speedup_by_team));
    return division;
  }
  division.by_direction = work.directions == 2 && threads > 1 && work.batch < 8 * threads;
  const int64_t wanted_parts = division.by_direction ? (threads + 1) / 2 : threads;
  division.parts = forward_parts ? forward_parts : std::clamp<int64_t>(work.batch, 1, wanted_parts);
  division.workers = threads;
  return division;
}

int shares_for_product(int64_t rows, int64_t weight_elements) {
  return shares_for((rows + kRowsPerRead) * weight_elements);
}

int shares_for_cells(int64_t rows, int64_t projection_size) {
  return int(std::min<int64_t>(rows, shares_for(kCellWork * rows * projection_size)));
}

// A product that reads the weight in place ends each output with a sum across the lanes. That costs relatively less
// when the weight's rows are long, so more input features need more rows before packing pays.
bool repays_packing_transposed(int64_t in_features, const WeightUse& use) {
  const bool is_memory_bound = in_features >= 256 && use.rows <= 4 * use.products;
  return use.rows > std::max<int64_t>(4, in_features / 4) && !is_memory_bound;
}

bool repays_packing(const WeightUse& use) { return use.rows > kEnoughRows; }

bool exceeds_cache(int64_t weight_elements) { return weight_elements > kL2WeightFloats; }

}  // namespace fastmc
