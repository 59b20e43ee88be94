#include "cpu/division.h"

#include <algorithm>

#include "cpu/team.h"
#include "cpu/threads.h"

namespace fastmc {
namespace {

// Reading a weight from the second-level cache takes about as long as multiplying this many rows by it.
constexpr double kRowsPerRead = 4;
// A cell's sigmoids and tanhs cost about this many multiply-adds for each row of the weights.
constexpr double kCellWork = 32;
// A share of less than this does not repay the threads' meeting, and passing their results between cores.
constexpr double kWorkPerShare = 1.2e5;
// Floats of weights that stay in the second-level cache beside the rows. The smallest such cache has 512 KB.
constexpr int64_t kCachedWeights = 100'000;
// With fewer rows than this, a thread spends more on fetching weights, or on its own sums of their gradients.
constexpr int64_t kEnoughRows = 64;

int shares_for(double work) { return int(std::clamp<double>(work / kWorkPerShare, 1, team_size())); }

}  // namespace

Division divide_recurrence(const RecurrentWork& work, int64_t parts) {
  const double recurrent = double(work.projection) * work.size, of_input = double(work.projection) * work.width;
  const double arithmetic = work.rows * (recurrent + of_input + kCellWork * work.projection);
  const int threads =
      workers_for(work.directions * (arithmetic + kRowsPerRead * (work.longest * recurrent + of_input)));
  const double rows_per_step = double(work.rows) / std::max<int64_t>(1, work.longest);
  const bool is_wide = exceeds_cache(int64_t(recurrent));

  Division division;
  division.group_size = is_wide ? kEnoughRows : 24;
  // The longest sample bounds what dividing by samples can gain.
  const double independent = std::min<double>(threads, rows_per_step * work.directions);
  const double shares = std::min<double>(threads, recurrent * (rows_per_step + kRowsPerRead) / kWorkPerShare);
  const bool has_few_rows = work.rows * work.directions < kEnoughRows * threads ||
                            (exceeds_cache(int64_t(recurrent / 2)) && rows_per_step < kEnoughRows * threads);
  const bool wants_team = shares > 1.25 * independent || (has_few_rows && shares >= std::min(2., independent));
  if (threads > 1 && parts <= 1 && wants_team) {
    division.team = std::max(2, int(shares));
    return division;
  }
  division.by_direction = work.directions == 2 && threads > 1 && work.batch < 8 * threads;
  const int64_t wanted = division.by_direction ? (threads + 1) / 2 : threads;
  division.parts = parts ? parts : std::clamp<int64_t>(work.batch, 1, wanted);
  division.workers = threads;
  return division;
}

int shares_for_product(int64_t rows, int64_t weights) { return shares_for((rows + kRowsPerRead) * weights); }

int shares_for_cells(int64_t rows, int64_t projection) {
  return int(std::min<int64_t>(rows, shares_for(kCellWork * rows * projection)));
}

// Read in place, each output ends in a sum across the lanes, which a long row of the weight hides better.
bool repays_packing_transposed(int64_t inputs, const WeightUse& use) {
  const bool waits_for_memory = inputs >= 256 && use.rows <= 4 * use.steps;
  return use.rows > std::max<int64_t>(4, inputs / 4) && !waits_for_memory;
}

bool repays_packing(const WeightUse& use) { return use.rows > kEnoughRows; }

bool exceeds_cache(int64_t weights) { return weights > kCachedWeights; }

}  // namespace fastmc
