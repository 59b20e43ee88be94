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

float sum_of(const float* x, int64_t count) {
  if (count > 64 * kLanes) return sum_row(x, count);
  Vec even{}, odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) even += load(x + i), odd += load(x + i + kLanes);
  for (; i < count; i += kLanes) even += first_lanes(count - i) ? load(x + i) : Vec{};
  return reduce_sum(even + odd);
}

float max_of(const float* x, int64_t count) {
  Vec largest = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes)
    largest = maximum(largest, first_lanes(count - i) ? load(x + i) : largest);
  return reduce_sum(as_number(largest != largest)) > 0 ? NAN : reduce_max(largest);
}

// Runs one of the operations across a row.
void run_across(const ScanInstruction& instruction, const float* a, float* result, const int32_t* list) {
  const int64_t width = instruction.width, size = instruction.size;
  switch (instruction.operation) {
    case ScanOperation::sum:
    case ScanOperation::max:
      for (int64_t group = 0; group < width; ++group, a += size) {
        const float value = instruction.operation == ScanOperation::sum ? sum_of(a, size) : max_of(a, size);
        width == 1 ? store(result, splat(value)) : void(result[group] = value);  // The next load takes a whole vector.
      }
      return;
    case ScanOperation::repeat:
      for (int64_t first = 0; first < width; first += size, ++a) {
        for (int64_t i = 0; i < size; i += kLanes) store(result + first + i, splat_bits(a));
      }
      return;
    case ScanOperation::gather:
      for (int64_t i = 0; i < width; ++i) result[i] = a[list[instruction.index + i]];
      return;
    default:
      std::memset(result, 0, width * sizeof(float));
      for (int64_t i = 0; i < size; ++i) result[list[instruction.index + i]] += a[i];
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
      FASTMC_ELEMENTWISE(erf, erf(a), Vec a);
      FASTMC_ELEMENTWISE(sin, sine<false>(a), Vec a);
      FASTMC_ELEMENTWISE(cos, sine<true>(a), Vec a);
      FASTMC_ELEMENTWISE(sigmoid_grad, a * b * (1 - b), Vec a, Vec b);
      FASTMC_ELEMENTWISE(tanh_grad, a * (1 - b * b), Vec a, Vec b);
      case ScanOperation::sum_rows:
        add_column_sums(spaces[instruction.a], rows, instruction.width, spaces[instruction.result].data);
        break;
      default:
        for (int64_t row = 0; row < rows; ++row) {
          run_across(instruction, spaces[instruction.a][row], spaces[instruction.result][row], lists);
        }
    }
  }
}

}  // namespace fastmc::FASTMC_ISA
