// The code into which fastmc/backends/cpu/assembling.py compiles a traced cell. It is an array of int32: a ScanHeader,
// its instructions, and then the lists of columns that some of those refer to.
//
// An instruction applies one operation to some rows. Its operands are ranges of columns in a few matrices, the
// *spaces*.
#pragma once

#include <cstdint>

namespace fastmc {

// The operations on each row by itself come first. a, b and c are the operands.
// clang-format off
#define FASTMC_SCAN_OPERATIONS                                                                    \
  /* Elementwise. A comparison gives 0 or 1. */                                                   \
  copy, add, subtract, multiply, divide, maximum, minimum, less, less_equal, equal,               \
  abs, floor, round, sqrt, exp, expm1, log, log1p, sin, cos, erf, sigmoid, tanh, relu, logsigmoid, \
  where,            /* a != 0 ? b : c */                                                          \
  multiply_add,     /* a * b + c */                                                               \
  sigmoid_grad,     /* a * b * (1 - b) */                                                         \
  tanh_grad,        /* a * (1 - b^2) */                                                           \
  /* On groups of `size` adjacent columns. */                                                     \
  sum, max, repeat,                                                                               \
  inverse_std,      /* of a around its mean b, with the epsilon whose bits are `index` */         \
  standardise,      /* (a - b) * c, with one b and one c for each group */                        \
  standardise_grad, /* from its result's gradient a, that result b, and c */                      \
  /* With the list of columns at `index`. */                                                      \
  gather,           /* result[i] = a[list[i]] */                                                  \
  scatter,          /* result[list[i]] += a[i] for i below `size`, starting from zeros */         \
  /* Into the space of sums. */                                                                   \
  sum_rows,         /* adds every row of a to the result */                                       \
  /* With the weight `index`. */                                                                  \
  product,          /* a W^T + b, where b is optional */                                          \
  input_grad,       /* a W + b */                                                                 \
  weight_grad,      /* dW += b^T a */                                                             \
  /* Between a space and the tensor `index`. */                                                   \
  read, write,                                                                                    \
  /* In the shared space. */                                                                      \
  fill              /* with the float whose bits are `index` */
// clang-format on

enum class ScanOperation : int32_t { FASTMC_SCAN_OPERATIONS };

#define FASTMC_QUOTED(...) #__VA_ARGS__
#define FASTMC_EXPANDED_AND_QUOTED(...) FASTMC_QUOTED(__VA_ARGS__)
constexpr char kScanOperationNames[] = FASTMC_EXPANDED_AND_QUOTED(FASTMC_SCAN_OPERATIONS);

enum ScanSpace : int32_t {
  kNoSpace,
  kSharedSpace,  // one row for all samples and steps
  kTileSpace,    // a few rows in the L1 cache, for values that live between two products
  kMemberSpace,  // a row for each sample of a group. It starts with the state, or with its gradient.
  kChunkSpace,   // a row for each row of a chunk
  kRecordSpace,  // the same rows of the records that are saved for backward
  kSumSpace,     // one row, for the gradients of shared values
  kSpaceCount
};

// The instructions run in this order. The three in the middle run once for each chunk.
enum ScanSection {
  kStart,   // once, on the shared space
  kBefore,  // on all of a chunk's rows
  kStep,    // on the rows of each step in turn
  kAfter,   // on all of a chunk's rows
  kFinish,  // once, on the space of sums
  kSectionCount
};

struct ScanOperand {
  ScanSpace space;
  int32_t column;
  int32_t step;  // 0 if one vector stands for all the columns, and otherwise 1
};

struct ScanInstruction {
  ScanOperation operation;
  int32_t width;  // of the result
  int32_t size, index;
  ScanOperand result, a, b, c;
};

struct ScanHeader {
  int32_t widths[kSpaceCount];
  int32_t section_starts[kSectionCount + 1];
  int32_t projection_size, input_size, hidden_size;  // of a built-in cell with as much work: see division.h
};

// `read` and `write` use this index for the outputs, or for their gradient.
constexpr int32_t kScanOutputs = -1;

}  // namespace fastmc
