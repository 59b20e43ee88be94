// The policy for dividing a recurrent op's work among threads, and for reading its weights. The kernels decide
// neither. Work is counted in multiply-adds.
//
//   By samples      Samples never interact, so no thread waits for another. Each thread reads all the weights, and
//                   in backward keeps its own sums of their gradients. This suits many rows.
//   By directions   The same for a bidirectional layer with few samples.
//   By hidden units A team shares each product. Each thread reads its own part of the weights, and writes its own
//                   part of their gradients, but the threads meet at every step. This suits wide weights or few rows.
#pragma once

#include <cstdint>

namespace fastmc {

struct RecurrentWork {
  int64_t batch, directions;
  int64_t rows, longest;  // kept steps: of all samples together, and of the longest
  int64_t projection;     // rows of each weight: the hidden size times the cell's gates
  int64_t width, size;    // columns of weight_ih and of weight_hh
};

struct Division {
  int64_t parts = 1;          // into which the samples are dealt
  bool by_direction = false;  // whether a part's two directions may run at once in backward too
  int workers = 1;            // threads that take the parts and directions
  int team = 1;               // threads that share each product. With more than 1, there is one part and one worker.
  int64_t group_size = 0;     // samples that take their steps together
};

// Backward passes the `parts` that forward chose, since the saved records follow them. Otherwise it is 0.
Division divide_recurrence(const RecurrentWork& work, int64_t parts);

// Into how many shares the current team cuts a product of `rows` rows by a weight of so many elements.
int shares_for_product(int64_t rows, int64_t weights);

// The same for the cells of `rows` samples at one step.
int shares_for_cells(int64_t rows, int64_t projection);

// How a weight is used in a call: on `rows` rows in all, over at most `steps` products.
struct WeightUse {
  int64_t rows, steps = 1;
};

// Whether copying a weight into the layout of the fastest product costs less than it saves, for y = x W^T and for
// the gradient of x. A weight can be changed without notice, so a copy never outlasts its call.
bool repays_packing_transposed(int64_t inputs, const WeightUse& use);
bool repays_packing(const WeightUse& use);

// Whether one thread's part of a weight is too large to stay in its cache from one step to the next.
bool exceeds_cache(int64_t weights);

}  // namespace fastmc
