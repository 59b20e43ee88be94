// ldmatrix, stmatrix, mma and wgmma. The layouts are those of the PTX manual's sections on matrix fragments.
#include "machine.h"

namespace {

using Lines = double (*)[16];  // the rows of A, or the columns of B

// In matrix `m`, lane 8m + r gives the address of row r, and lane 4r + c holds that row's columns 2c and 2c + 1.
uint16_t& matrix_element(uint16_t (&rows)[8][8], int lane, int half, bool transposed) {
  const int row = lane / 4, column = lane % 4 * 2 + half;
  return transposed ? rows[column][row] : rows[row][column];
}

void load_matrices(Step& s) {
  uint16_t rows[4][8][8];
  for (int lane = 0; lane < 8 * s.length(0); lane++)
    memcpy(rows[lane / 8][lane % 8], s.read(s.locate(s.x.space, s.address(1, lane), 16, 16)), 16);
  for (int m = 0; m < s.length(0); m++)
    s.set(
        [&](int lane) {
          const uint32_t high = matrix_element(rows[m], lane, 1, s.x.variant);
          return high << 16 | matrix_element(rows[m], lane, 0, s.x.variant);
        },
        m);
}

void store_matrices(Step& s) {
  for (int m = 0; m < s.length(1); m++) {
    uint16_t rows[8][8];
    for (int lane = 0; lane < 32; lane++)
      for (int half : {0, 1}) matrix_element(rows, lane, half, s.x.variant) = s.operand(1, m)[lane] >> 16 * half;
    for (int row = 0; row < 8; row++) s.write(s.locate(s.x.space, s.address(0, 8 * m + row), 16, 16), rows[row]);
  }
}

// Unpacks A as [row][depth] or B as [column][depth]. A register holds 8 lines of 16 bytes. A has two sets of lines.
void unpack(Step& s, int position, Type type, int sets, Lines lines) {
  const int packed = 32 / type.bits;
  for (int r = 0; r < s.length(position); r++)
    for (int lane = 0; lane < 32; lane++)
      for (int i = 0; i < packed; i++)
        lines[r % sets * 8 + lane / 4][(r / sets * 4 + lane % 4) * packed + i] =
            to_real(s.operand(position, r)[lane] >> 16 * i, type);
}

// Sets the result to a @ b.T, plus the operand at `addend` unless that is negative.
void multiply(Step& s, Lines a, Lines b, int depth, int addend) {
  const Type single{'f', 32};
  for (int r = 0; r < s.length(0); r++)
    s.set(
        [&](int lane) {
          const int row = r / 2 % 2 * 8 + lane / 4, column = r / 4 * 8 + lane % 4 * 2 + r % 2;
          double total = addend < 0 ? 0 : to_real(s.operand(addend, r)[lane], single);
          for (int k = 0; k < depth; k++) total += a[row][k] * b[column][k];
          return from_real(total, single);
        },
        r);
}

void mma(Step& s) {
  double a[16][16], b[8][16];
  unpack(s, 1, s.x.types[1], 2, a);
  unpack(s, 2, s.x.types[2], 1, b);
  multiply(s, a, b, s.length(2) * 128 / s.x.types[2].bits, 3);
}

// Reads `count` lines from line `first` on, of the matrix in shared memory that a wgmma's descriptor points to.
void unpack_shared(Step& s, uint64_t descriptor, Type type, bool transposed, int first, int count, Lines lines) {
  const auto field = [&](int bit) { return int(descriptor >> bit & 0x3FFF) * 16; };
  const int start = field(0), leading = field(16), stride = field(32), size = type.bits / 8;
  const int width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;  // of the swizzling pattern, in bytes
  if (descriptor >> 49 & 7) throw Fault("not simulated: a descriptor with a base offset");
  for (int line = first; line < first + count; line++)
    for (int k = 0; k < 32 / size; k++) {
      const int along = (transposed ? line : k) * size, across = transposed ? k : line;
      const bool swapped = transposed && width == 16;
      int address = start + along % width + across % 8 * width;
      address += along / width * (swapped ? stride : leading) + across / 8 * (swapped ? leading : stride);
      address ^= (address >> 7 & (width / 16 - 1)) << 4;
      const Bytes bytes = s.locate(IN_SHARED, address, size, size);
      uint64_t value = 0;
      memcpy(&value, s.read(bytes), size);
      lines[line - first][k] = to_real(value, type);
      s.warp.product_operands.back().push_back(bytes);
    }
}

// Each warp computes its own 16 rows, at once. Its operands in shared memory count as being read until the wait.
void wgmma(Step& s) {
  double a[16][16], b[256][16];
  const Type type = s.x.types[1];
  const int last = s.x.operands.size() - 1;
  const bool can_transpose = type.bits == 16;
  if (s.operand(4)[0] != 1 || s.operand(5)[0] != 1) throw Fault("not simulated: a negated operand");
  if (s.length(1) > 1)
    unpack(s, 1, type, 2, a);
  else
    unpack_shared(s, s.operand(1)[0], type, can_transpose && s.operand(6)[0], s.warp.index % 4 * 16, 16, a);
  unpack_shared(s, s.operand(2)[0], type, can_transpose && s.operand(last)[0], 0, 2 * s.length(0), b);
  multiply(s, a, b, 256 / type.bits, s.operand(3)[0] & 1 ? 0 : -1);
}

void wait_for_products(Step& s) {
  for (auto& groups = s.warp.product_operands; groups.size() > s.operand(0)[0] + 1; groups.pop_front())
    for (Bytes bytes : groups.front()) s.read(bytes);
}

}  // namespace

void decode_tensor_cores(Instruction& x) {
  x.needs_whole_warp = true;
  if (x.name == "ldmatrix" || x.name == "stmatrix") {
    x.unit = SHARED, x.variant = x.has("trans"), x.has_result = x.name == "ldmatrix";
    x.space = x.has("shared") || x.has("shared::cta") ? IN_SHARED : GENERIC;
    if (x.has("m8n8") && x.has("b16")) x.run = x.has_result ? load_matrices : store_matrices;
  } else if (x.types.empty()) {
    x.unit = FREE, x.has_result = false;
    if (x.has("fence")) x.run = [](Step&) {};
    if (x.has("commit_group")) x.run = [](Step& s) { s.warp.product_operands.emplace_back(); };
    if (x.has("wait_group")) x.run = wait_for_products;
  } else if (x.types[0].kind == 'f' && x.types[0].bits == 32 && x.types.size() >= 3 && x.types[1].is_float()) {
    x.unit = TENSOR;
    if (x.name == "wgmma" || x.has("m16n8k16") || x.has("m16n8k8")) x.run = x.name == "mma" ? mma : wgmma;
  }
}
