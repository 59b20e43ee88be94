#include "cpu/scan/row_operations.h"

#include "cpu/vector/more_maths.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Applies function(a), function(a, b) or function(a, b, c) to each vector.
template <class Function>
__attribute__((noinline)) void elementwise(const ScanInstruction& instruction, const Spaces& spaces, int64_t rows,
                                           Function function) {
  const Matrix result = spaces[instruction.result], a = spaces[instruction.a], b = spaces[instruction.b],
               c = spaces[instruction.c];
  const int64_t width = instruction.width, a_step = instruction.a.step * kLanes, b_step = instruction.b.step * kLanes,
                c_step = instruction.c.step * kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    float* const to = result[row];
    const float *x = a[row], *y = b[row], *z = c[row];
    for (int64_t i = 0; i < width; i += kLanes, x += a_step, y += b_step, z += c_step) {
      if constexpr (std::is_invocable_v<Function, Vec>) {
        store(to + i, function(load(x)));
      } else if constexpr (std::is_invocable_v<Function, Vec, Vec>) {
        store(to + i, function(load(x), load(y)));
      } else {
        store(to + i, function(load(x), load(y), load(z)));
      }
    }
  }
}

FASTMC_INLINE Vec as_number(Ints flags) { return flags ? splat(1) : Vec{}; }

// Unlike `max` and `min`, these return NaN if either operand is NaN, as torch's do.
FASTMC_INLINE Vec maximum(Vec a, Vec b) { return a == a ? max(a, b) : a; }
FASTMC_INLINE Vec minimum(Vec a, Vec b) { return a == a ? min(a, b) : a; }

// Returns the sum of term(i) over a group, where `term` gives the vector that starts at column i.
template <class Term>
FASTMC_INLINE float sum_of(int64_t count, Term term) {
  const auto within = [=](int64_t i) { return first_lanes(count - i) ? term(i) : Vec{}; };
  if (count > 64 * kLanes) return reduce_sum(cascade_sum(count, kLanes, within));
  Vec even{}, odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) even += term(i), odd += term(i + kLanes);
  for (; i < count; i += kLanes) even += within(i);
  return reduce_sum(even + odd);
}

float max_of(const float* x, int64_t count) {
  Vec largest = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes)
    largest = maximum(largest, first_lanes(count - i) ? load(x + i) : largest);
  return reduce_sum(as_number(largest != largest)) > 0 ? NAN : reduce_max(largest);
}

// Stores reduce(a, b) for each group. b has one value for each group.
template <class Reduce>
void reduce_groups(const ScanInstruction& instruction, const Spaces& spaces, int64_t rows, Reduce reduce) {
  const Matrix result = spaces[instruction.result], a = spaces[instruction.a], b = spaces[instruction.b];
  const int64_t groups = instruction.width, size = instruction.size;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      const float value = reduce(a[row] + group * size, b.data ? b[row][group] : 0);
      // A load of a whole vector would have to wait for the store of a single float.
      groups == 1 ? store(result[row], splat(value)) : void(result[row][group] = value);
    }
  }
}

// Fills each group with the vectors of a function of the column. prepare(row, group) returns that function.
template <class Prepare>
void fill_groups(const ScanInstruction& instruction, const Spaces& spaces, int64_t rows, Prepare prepare) {
  const Matrix result = spaces[instruction.result];
  const int64_t width = instruction.width, size = instruction.size;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t group = 0, first = 0; first < width; ++group, first += size) {
      const auto vector_at = prepare(row, group);
      for (int64_t i = 0; i < size; i += kLanes) store(result[row] + first + i, vector_at(i));
    }
  }
}

// Runs one of the operations that are not elementwise.
void run_across(const ScanInstruction& instruction, const Spaces& spaces, int64_t rows, const int32_t* lists) {
  const Matrix result = spaces[instruction.result], a = spaces[instruction.a], b = spaces[instruction.b],
               c = spaces[instruction.c];
  const int64_t width = instruction.width, size = instruction.size;
  switch (instruction.operation) {
    case ScanOperation::sum:
      return reduce_groups(instruction, spaces, rows,
                           [=](const float* x, float) { return sum_of(size, [=](int64_t i) { return load(x + i); }); });
    case ScanOperation::max:
      return reduce_groups(instruction, spaces, rows, [=](const float* x, float) { return max_of(x, size); });
    case ScanOperation::inverse_std:
      return reduce_groups(instruction, spaces, rows, [&](const float* x, float mean) {
        const float squares = sum_of(size, [=](int64_t i) { return (load(x + i) - mean) * (load(x + i) - mean); });
        return 1 / __builtin_sqrtf(squares / size + Vec(Ints{} + instruction.index)[0]);
      });
    case ScanOperation::repeat:
      return fill_groups(instruction, spaces, rows, [=](int64_t row, int64_t group) {
        return [value = splat_bits(a[row] + group)](int64_t) { return value; };
      });
    case ScanOperation::standardise:
      return fill_groups(instruction, spaces, rows, [=](int64_t row, int64_t group) {
        return [x = a[row] + group * size, mean = b[row][group], scale = c[row][group]](int64_t i) {
          return (load(x + i) - mean) * scale;
        };
      });
    case ScanOperation::standardise_grad:  // dx = (dy - mean(dy) - y * mean(dy * y)) * inverse_std
      return fill_groups(instruction, spaces, rows, [=](int64_t row, int64_t group) {
        const float *dy = a[row] + group * size, *y = b[row] + group * size, scale = c[row][group];
        const float mean = sum_of(size, [=](int64_t i) { return load(dy + i); }) / size;
        const float slope = sum_of(size, [=](int64_t i) { return load(dy + i) * load(y + i); }) / size;
        return [=](int64_t i) { return (load(dy + i) - mean - load(y + i) * slope) * scale; };
      });
    case ScanOperation::gather:
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < width; ++i) result[row][i] = a[row][lists[instruction.index + i]];
      }
      return;
    case ScanOperation::scatter:
      for (int64_t row = 0; row < rows; ++row) {
        std::memset(result[row], 0, width * sizeof(float));
        for (int64_t i = 0; i < size; ++i) result[row][lists[instruction.index + i]] += a[row][i];
      }
      return;
    default:
      return add_column_sums(a, rows, width, result.data);
  }
}

}  // namespace

void run_row_operations(const ScanInstruction* begin, const ScanInstruction* end, const Spaces& spaces, int64_t rows,
                        const int32_t* lists) {
  for (const ScanInstruction* next = begin; next < end; ++next) {
    const ScanInstruction& instruction = *next;
#define FASTMC_ELEMENTWISE(name, formula, ...)                                   \
  case ScanOperation::name:                                                      \
    elementwise(instruction, spaces, rows, [](__VA_ARGS__) { return formula; }); \
    break
    switch (instruction.operation) {
      FASTMC_ELEMENTWISE(copy, a, Vec a);
      FASTMC_ELEMENTWISE(add, a + b, Vec a, Vec b);
      FASTMC_ELEMENTWISE(subtract, a - b, Vec a, Vec b);
      FASTMC_ELEMENTWISE(multiply, a * b, Vec a, Vec b);
      FASTMC_ELEMENTWISE(divide, a / b, Vec a, Vec b);
      FASTMC_ELEMENTWISE(maximum, maximum(a, b), Vec a, Vec b);
      FASTMC_ELEMENTWISE(minimum, minimum(a, b), Vec a, Vec b);
      FASTMC_ELEMENTWISE(less, as_number(a < b), Vec a, Vec b);
      FASTMC_ELEMENTWISE(less_equal, as_number(a <= b), Vec a, Vec b);
      FASTMC_ELEMENTWISE(equal, as_number(a == b), Vec a, Vec b);
      FASTMC_ELEMENTWISE(where, a != 0 ? b : c, Vec a, Vec b, Vec c);
      FASTMC_ELEMENTWISE(multiply_add, a * b + c, Vec a, Vec b, Vec c);
      FASTMC_ELEMENTWISE(abs, abs(a), Vec a);
      FASTMC_ELEMENTWISE(floor, floor(a), Vec a);
      FASTMC_ELEMENTWISE(round, round(a), Vec a);
      FASTMC_ELEMENTWISE(sqrt, sqrt(a), Vec a);
      FASTMC_ELEMENTWISE(exp, exp_of_any(a), Vec a);
      FASTMC_ELEMENTWISE(expm1, expm1(a), Vec a);
      FASTMC_ELEMENTWISE(log, log(a), Vec a);
      FASTMC_ELEMENTWISE(log1p, log1p(a), Vec a);
      FASTMC_ELEMENTWISE(sigmoid, sigmoid(a), Vec a);
      FASTMC_ELEMENTWISE(tanh, tanh(a), Vec a);
      FASTMC_ELEMENTWISE(relu, max(Vec{}, a), Vec a);
      FASTMC_ELEMENTWISE(logsigmoid, logsigmoid(a), Vec a);
      FASTMC_ELEMENTWISE(erf, erf(a), Vec a);
      FASTMC_ELEMENTWISE(sin, sine<false>(a), Vec a);
      FASTMC_ELEMENTWISE(cos, sine<true>(a), Vec a);
      FASTMC_ELEMENTWISE(sigmoid_grad, a * b * (1 - b), Vec a, Vec b);
      FASTMC_ELEMENTWISE(tanh_grad, a * (1 - b * b), Vec a, Vec b);
      default:
        run_across(instruction, spaces, rows, lists);
    }
  }
}

}  // namespace fastmc::FASTMC_ISA
