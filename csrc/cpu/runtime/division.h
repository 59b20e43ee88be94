// The policy for the recurrent ops: how their work is divided among threads, and whether a weight is packed (copied
// into the layout of the fastest matrix product) or read in place. The kernels only follow these decisions. Work is
// counted in multiply-adds.
//
// There are three ways to divide the work:
//
//   By samples       Samples never interact, so no thread waits for another. Each thread reads all the weights, and in
//                    backward has its own partial sums of their gradients. This suits many rows.
//   By directions    The two directions of a bidirectional layer also run at once. This suits few samples.
//   By hidden units  A team (see team.h) shares each product. Each thread reads its own part of the weights, and writes
//                    its own part of their gradients, but the threads synchronise at every step. This suits large
//                    weights or few rows.
#pragma once

#include <cstdint>

namespace fastmc {

struct RecurrentWork {
  int64_t batch, directions;
  int64_t rows;                     // kept steps of all the samples together
  int64_t longest;                  // kept steps of the longest sample
  int64_t projection_size;          // rows of each weight: the hidden size times the cell's gates
  int64_t input_size, hidden_size;  // columns of weight_ih and of weight_hh
};

struct Division {
  int64_t parts = 1;          // lists of samples; one task takes one part
  bool by_direction = false;  // whether backward runs a part's two directions at once, as forward always may
  int workers = 1;            // threads that take the parts and directions
  int team = 1;               // threads that share each product; above 1, `parts` and `workers` are both 1
  int64_t group_size = 0;     // the most samples that take their steps together
};

// Chooses the division. Backward passes the number of parts that forward chose, because the saved records are ordered
// by part. Forward passes 0.
Division divide_recurrence(const RecurrentWork& work, int64_t forward_parts);

// Returns how many threads of the current team should share the product of `rows` rows with a weight of
// `weight_elements` elements.
int shares_for_product(int64_t rows, int64_t weight_elements);

// Returns how many should share the elementwise cell arithmetic of `rows` samples at one step.
int shares_for_cells(int64_t rows, int64_t projection_size);

// How much one call uses a weight: it multiplies `rows` rows in all, spread over at most `products` matrix products.
struct WeightUse {
  int64_t rows, products = 1;
  int terms = 0;  // see matrix_unit.h
};

// These say whether packing a weight saves more time than it takes. The first is for y = x W^T, and the second is for
// the backward product dx = dy W. A packed copy is never cached between calls, because a weight can be edited in place
// without changing its version counter.
bool repays_packing_transposed(int64_t in_features, const WeightUse& use);
bool repays_packing(const WeightUse& use);

// Whether one thread's part of a weight is too large to stay in its L2 cache from one step to the next.
bool exceeds_cache(int64_t weight_elements);

}  // namespace fastmc
