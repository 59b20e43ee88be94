// Arithmetic, conversions and exchanges within a warp. `decode` refuses whatever is not implemented.
#include <algorithm>
#include <cmath>

#include "machine.h"

namespace {

using Run = void (*)(Step&);
using Table = std::map<std::string, Run>;

// In the macros below, a, b, c and d are one lane's inputs.
#define INPUT(n) s.operand(std::min<int>(n, s.x.operands.size() - 1))
#define INTEGER(expression)                                                                          \
  [](Step& s) {                                                                                      \
    const Type type = s.x.types[0];                                                                  \
    const Lanes &A = INPUT(1), &B = INPUT(2), &C = INPUT(3), &D = INPUT(4);                          \
    s.set([&](int lane) -> uint64_t {                                                                \
      const uint64_t a = extend(A[lane], type), b = extend(B[lane], type), c = C[lane], d = D[lane]; \
      const bool is_signed = type.kind == 's';                                                       \
      const uint32_t shift = B[lane], bits = type.bits;                                              \
      return expression;                                                                             \
    });                                                                                              \
  }
#define REAL(expression) [](Step& s) { real(s, [](double a, double b, double c) -> double { return expression; }); }
#define SINGLE(expression)                                                                        \
  [](Step& s) {                                                                                   \
    const Lanes &A = INPUT(1), &B = INPUT(2), &C = INPUT(3);                                      \
    s.set([&](int lane) {                                                                         \
      const float a = bit_cast<float>(uint32_t(A[lane])), b = bit_cast<float>(uint32_t(B[lane])), \
                  c = bit_cast<float>(uint32_t(C[lane]));                                         \
      return bit_cast<uint32_t>(float(expression));                                               \
    });                                                                                           \
  }

void real(Step& s, double (*f)(double, double, double)) {
  const Type type = s.x.types[0];
  const auto flushed = [&](double v) { return s.x.flushes && std::abs(v) < 0x1p-126 ? v * 0 : v; };
  s.set([&](int lane) {
    uint64_t result = 0;
    for (int shift = 0; shift < type.count * type.bits; shift += type.bits) {
      const auto input = [&](int n) { return flushed(to_real(INPUT(n)[lane] >> shift, type)); };
      result |= from_real(flushed(f(input(1), input(2), input(3))), type) << shift;
    }
    return result;
  });
}

// Adds an error of up to 2^-bits, about as large as the manual allows. It depends only on the value, and spares powers
// of two.
double approximate(double exact, int bits) {
  const uint64_t fraction = uint64_t(bit_cast<uint32_t>(float(exact))) & 0x7FFFFF;
  return exact * (1 + std::ldexp(double(int64_t(fraction * 0x9E3779B97F4A7C15)), -63 - bits));
}

uint64_t high_half(uint64_t a, uint64_t b, bool is_signed, int bits) {
  return is_signed ? __int128(int64_t(a)) * int64_t(b) >> bits : (unsigned __int128)a * b >> bits;
}

uint64_t divide(uint64_t a, uint64_t b, bool is_signed) {
  return !b ? ~0ull : !is_signed ? a / b : b == ~0ull ? -a : int64_t(a) / int64_t(b);
}

uint64_t extract_field(uint64_t a, uint32_t start, uint32_t length, Type type) {
  if (!length) return 0;
  if (start >= uint32_t(type.bits)) return type.kind == 's' ? int64_t(a) >> 63 : 0;
  return extend(a >> start, {type.kind, int(std::min(length, type.bits - start))});
}

uint64_t insert_field(uint64_t field, uint64_t into, uint32_t start, uint32_t length) {
  const uint64_t mask = length && start < 64 ? low_bits(~0ull, std::min(length, 64u)) << start : 0;
  return (into & ~mask) | (field << start % 64 & mask);
}

uint64_t permute(uint64_t bytes, uint64_t selectors) {
  uint64_t result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    const int8_t byte = bytes >> 8 * (selectors & 7);
    result |= uint64_t(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

uint64_t look_up(uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
  uint64_t result = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

// Adds two pairs of 16-bit integers, with no carry from one sum to the other.
void add_halves(Step& s) {
  const Lanes &A = s.operand(1), &B = s.operand(2);
  s.set([&](int lane) { return low_bits(A[lane] + B[lane], 16) | ((A[lane] >> 16) + (B[lane] >> 16)) << 16; });
}

const Table INTEGERS = {
    {"add", INTEGER(a + b)},
    {"sub", INTEGER(a - b)},
    {"mul.lo", INTEGER(a * b)},
    {"mul.wide", INTEGER(a * b)},
    {"mul.hi", INTEGER(high_half(a, b, is_signed, bits))},
    {"mad.lo", INTEGER(a * b + c)},
    {"mad.wide", INTEGER(a * b + c)},
    {"div", INTEGER(divide(a, b, is_signed))},
    {"rem", INTEGER(a - divide(a, b, is_signed) * b)},
    {"neg", INTEGER(-a)},
    {"abs", INTEGER(int64_t(a) < 0 ? -a : a)},
    {"min", INTEGER((is_signed ? int64_t(a) < int64_t(b) : a < b) ? a : b)},
    {"max", INTEGER((is_signed ? int64_t(a) > int64_t(b) : a > b) ? a : b)},
    {"and", INTEGER(a & b)},
    {"or", INTEGER(a | b)},
    {"xor", INTEGER(a ^ b)},
    {"not", INTEGER(~a)},
    {"shl", INTEGER(shift < bits ? a << shift : 0)},
    {"shr", INTEGER(is_signed      ? uint64_t(int64_t(a) >> std::min(shift, 63u))
                    : shift < bits ? a >> shift
                                   : 0)},
    {"shf.l.wrap", INTEGER((b << 32 | a) << (c & 31) >> 32)},
    {"shf.r.wrap", INTEGER((b << 32 | a) >> (c & 31))},
    {"bfe", INTEGER(extract_field(a, b & 255, c & 255, type))},
    {"bfi", INTEGER(insert_field(a, b, c & 255, d & 255))},
    {"popc", INTEGER(__builtin_popcountll(a))},
    {"prmt", INTEGER(permute(b << 32 | a, c))},
    {"lop3", INTEGER(look_up(a, b, c, d))},
    {"cvta.global", INTEGER(a)},
    {"cvta.to.global", INTEGER(a)},
    {"cvta.shared", INTEGER(uint32_t(a) + SHARED_WINDOW)},
    {"cvta.to.shared", INTEGER(a - SHARED_WINDOW)},
};

const Table SINGLES = {// the most frequent instructions, without the detour through double
                       {"add", SINGLE(a + b)},
                       {"sub", SINGLE(a - b)},
                       {"mul", SINGLE(a * b)},
                       {"fma", SINGLE(std::fma(a, b, c))}};

const Table REALS = {
    {"add", REAL(a + b)},
    {"sub", REAL(a - b)},
    {"mul", REAL(a * b)},
    {"fma", REAL(std::fma(a, b, c))},
    {"neg", REAL(-a)},
    {"abs", REAL(std::abs(a))},
    {"min", REAL(std::fmin(a, b))},
    {"max", REAL(std::fmax(a, b))},
    {"min.NaN", REAL(a != a || b != b ? NAN : std::fmin(a, b))},
    {"max.NaN", REAL(a != a || b != b ? NAN : std::fmax(a, b))},
    {"div", REAL(a / b)},
    {"rcp", REAL(1 / a)},
    {"sqrt", REAL(std::sqrt(a))},
    {"div.full", REAL(approximate(a / b, 23))},
    {"rcp.approx", REAL(approximate(1 / a, 24))},
    {"ex2.approx", REAL(approximate(std::exp2(a), 23))},
    {"tanh.approx", REAL(approximate(std::tanh(a), 11))},
};

void move(Step& s) {
  const int parts = std::max(s.length(0), s.length(1)), bits = s.x.types[0].bits / parts;
  const Lanes first = s.operand(1);
  if (s.length(1) == 1)
    for (int i = 0; i < parts; i++) s.set([&](int lane) { return first[lane] >> bits * i; }, i);
  else
    s.set([&](int lane) {
      uint64_t packed = 0;
      for (int i = 0; i < parts; i++) packed |= low_bits(s.operand(1, i)[lane], bits) << bits * i;
      return packed;
    });
}

void select(Step& s) {
  const Lanes &a = s.operand(1), &b = s.operand(2), &condition = s.operand(3);
  s.set([&](int lane) { return condition[lane] & 1 ? a[lane] : b[lane]; });
}

// A comparison is the set of outcomes for which it holds.
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
const std::map<std::string, int> COMPARISONS = {
    {"lt", 1},   {"eq", 2},   {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9},
    {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}, {"lo", 1}, {"ls", 3},  {"hi", 4},  {"hs", 6}};

template <class T>
int outcome(T a, T b) {
  return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
}

void compare(Step& s) {
  const Type type = s.x.types[0];
  const Lanes &a = s.operand(1), &b = s.operand(2);
  const uint64_t sign = type.kind == 's' ? 1ull << 63 : 0;
  for (int i = 0; i < type.count; i++)
    s.set(
        [&](int lane) {
          const int found = type.is_float()
                                ? outcome(to_real(a[lane] >> 16 * i, type), to_real(b[lane] >> 16 * i, type))
                                : outcome(extend(a[lane], type) ^ sign, extend(b[lane], type) ^ sign);
          return (found & s.x.variant) != 0;
        },
        i);
}

void convert(Step& s) {
  const Type to = s.x.types[0], from = s.x.types[1];
  s.set([&](int lane) -> uint64_t {
    const uint64_t a = s.operand(1)[lane], whole = extend(a, from);
    if (!to.is_float()) return extend(whole, to);
    if (!from.is_float()) return from_real(from.kind == 's' ? double(int64_t(whole)) : double(whole), to);
    const uint64_t first = from_real(to_real(a, from), to);
    return to.count == 1 ? first : first << 16 | from_real(to_real(s.operand(2)[lane], from), to);
  });
}

void shuffle(Step& s) {
  s.set([&](int lane) {
    if (uint32_t(s.operand(4)[lane]) != WHOLE_WARP) throw Fault("not simulated: a shuffle among some of the lanes");
    const int b = s.operand(2)[lane] & 31, c = s.operand(3)[lane], segment = c >> 8 & 31;
    const int limit = (lane & segment) | (c & 31 & ~segment);
    const int source = s.x.variant ? lane ^ b : (lane & segment) | (b & ~segment);
    return s.operand(1)[source <= limit ? source : lane];
  });
}

const std::vector<std::string> REDUCTIONS = {"add", "min", "max", "and", "or", "xor"};

void reduce(Step& s) {
  if (uint32_t(s.operand(2)[0]) != WHOLE_WARP) throw Fault("not simulated: a reduction among some of the lanes");
  int64_t total = extend(s.operand(1)[0], s.x.types[0]);
  for (int lane = 1; lane < 32; lane++) {
    const int64_t v = extend(s.operand(1)[lane], s.x.types[0]);
    total = std::array{total + v, std::min(total, v), std::max(total, v), total & v, total | v, total ^ v}[s.x.variant];
  }
  s.set([&](int) { return total; });
}

// The opcode without its types, and without the modifiers that need no implementation of their own.
std::string stem(const Instruction& x) {
  std::string result = x.opcode.substr(0, x.opcode.rfind('.'));
  for (const std::string modifier : {".rn", ".ftz"})
    if (x.has(modifier.substr(1))) result.erase(result.find(modifier), modifier.size());
  return result;
}

Run find(const Table& table, const std::string& key) { return table.count(key) ? table.at(key) : nullptr; }

}  // namespace

void decode(Instruction& x) {
  const std::string &name = x.name, key = stem(x), mode = key.substr(key.rfind('.') + 1);
  const Run nothing = [](Step&) {};
  x.flushes = x.has("ftz");
  if (name == "ld" || name == "st" || name == "cp") {
    decode_memory(x);
  } else if (name == "ldmatrix" || name == "stmatrix" || name == "mma" || name == "wgmma") {
    decode_tensor_cores(x);
  } else if (name == "bra" || name == "call" || name == "ret") {
    x.flow = name == "bra" ? BRANCH : name == "call" ? CALL : RETURN;
    x.run = nothing, x.has_result = false, x.needs_whole_warp = x.flow == CALL;
  } else if (name == "fence" || x.opcode == "bar.warp.sync") {
    x.run = nothing, x.has_result = false, x.needs_whole_warp = name == "bar";
  } else if ((name == "bar" || name == "barrier") && x.has("sync") && x.operands.size() == 1) {
    x.run = nothing, x.has_result = false, x.needs_whole_warp = true, x.flow = WAIT, x.unit = BARRIER;
  } else if (name == "shfl" && (mode == "bfly" || mode == "idx") && x.operands[0].registers.size() == 1) {
    x.run = shuffle, x.variant = mode == "bfly", x.needs_whole_warp = true, x.unit = SHUFFLE;
  } else if (name == "redux" && !x.types[0].is_float()) {
    x.variant = std::find(REDUCTIONS.begin(), REDUCTIONS.end(), mode) - REDUCTIONS.begin();
    x.run = reduce, x.needs_whole_warp = true, x.unit = SHUFFLE;
  } else if (name == "mov") {
    x.run = move, x.unit = FREE;
  } else if (name == "selp") {
    x.run = select;
  } else if (name == "setp" && x.operands.size() == 3 && int(x.operands[0].registers.size()) == x.types[0].count) {
    x.run = compare, x.variant = COMPARISONS.at(mode);
  } else if (name == "cvt") {
    const bool is_plain = std::count(key.begin(), key.end(), '.') == 1 || x.opcode == "cvt.rna.tf32.f32";
    if (is_plain && (x.types[0].is_float() || !x.types[1].is_float())) x.run = convert;
  } else if (x.types.size() == 1 && x.types[0].is_float()) {
    const Type type = x.types[0];
    if (type.kind == 'f' && type.bits == 32 && type.count == 1 && !x.flushes) x.run = find(SINGLES, key);
    if (!x.run) x.run = find(REALS, key);
    if (x.has("approx") || name == "div" || name == "rcp" || name == "sqrt") x.unit = SPECIAL;
  } else if (x.types.size() == 1 && x.types[0].count == 1) {
    x.run = find(INTEGERS, key);
  } else if (x.opcode == "add.s16x2" || x.opcode == "add.u16x2") {
    x.run = add_halves;
  }
  if (!x.run) throw Fault("not simulated: " + x.opcode + " at line " + std::to_string(x.ptx_line) + " of the PTX");
}
