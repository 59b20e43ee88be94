// Divides the rows of a layer that treats each row by itself.
#pragma once

#include "cpu/runtime/team.h"
#include "cpu/runtime/threads.h"
#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {

// Calls visit(rows, scratch) for blocks of `count` rows. Call it as the leader of a team. With enough rows, each thread
// takes blocks of its own. Otherwise the leader takes them all, and the team shares each product by columns.
template <class Visit>
void for_each_row_block(int64_t count, Visit visit) {
  constexpr int64_t kFewestRows = 48, kMostRows = 96;
  const int64_t threads = count >= kFewestRows * team_size() ? team_size() : 1;
  const int64_t blocks = ceil_div(ceil_div(count, kMostRows), threads) * threads;
  parallel(blocks, int(threads), [&](int64_t index, Scratch& scratch) {
    const int64_t first = count * index / blocks;
    visit(Positions{nullptr, first, count * (index + 1) / blocks - first}, scratch);
  });
}

}  // namespace fastmc::FASTMC_ISA
