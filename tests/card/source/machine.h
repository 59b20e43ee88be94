// The state of a running program: its warps, its shared memory, and the record of who touched which byte.
#pragma once

#include <array>
#include <cstring>
#include <deque>

#include "ptx.h"

using Lanes = std::array<uint64_t, 32>;  // A register. Bits above an instruction's type are ignored when it is read.
constexpr uint32_t WHOLE_WARP = ~0u;
constexpr uint8_t POISON = 0xFF;  // NaN in every floating type

// Time is counted in intervals. A new one starts with each program and after each barrier.
struct History {
  uint32_t written = 0, read = 0;     // the intervals of a byte's last write and read
  uint16_t writers = 0, readers = 0;  // the warps that did so in those intervals, as bits
  uint32_t in_flight = 0;             // the copies to this byte that nobody has waited for yet
};

struct Bytes {
  uint8_t* data;
  History* history;
  int count;
  bool is_shared;
};

// A cp.async that has been issued. Its bytes arrive at the last moment that PTX allows.
struct Copy {
  Bytes to, from;
  double arrival;
};

struct Frame {
  const Function* function;
  std::vector<Lanes> registers;
  std::vector<double> ready;  // for each register, the cycle at which its value is there
  std::vector<uint8_t> parameters;
  int next = 0;  // the instruction that the active lanes run next
  uint32_t active = WHOLE_WARP;
  double called_at = 0;            // in cycles
  std::map<int, uint32_t> parked;  // after a branch that split the warp: the other lanes, by their next instruction
  uint8_t* parameter(int lane, int offset) { return &parameters.at(lane * function->parameter_bytes + offset); }
};

struct Warp {
  int index;
  std::vector<Frame> stack;
  const Instruction* barrier = nullptr;                // where it waits
  std::deque<std::vector<Copy>> copies{1};             // groups, oldest first; the last is not committed yet
  std::deque<std::vector<Bytes>> product_operands{1};  // the same for the shared memory that a wgmma reads
  double clock = 0, last_start = 0, busy = 0;          // see `cost.h`
};

struct Program {
  const Module* module;
  std::string kernel;
  std::array<unsigned, 3> index, grid;
  unsigned threads;
  std::vector<uint8_t> shared;
  std::vector<History> shared_history;
  std::vector<uint64_t> words;  // while profiling: the addresses, over 4, that the running instruction has touched
  uint64_t bank_cycles = 0;     // see `cost.h`
  uint32_t start = 0, now = 0;  // its first interval and the current one, counted through the launch
};

// One instruction, as one warp runs it.
struct Step {
  Program& program;
  Warp& warp;
  Frame& frame;
  const Instruction& x;
  uint32_t mask;
  bool missed_cache = false;  // whether it read global memory that this launch had not read since its last write

  Lanes& operand(int position, int element = 0) { return frame.registers[x.operands[position].registers[element]]; }
  int length(int position) const { return x.operands[position].registers.size(); }
  uint64_t address(int position, int lane) { return operand(position)[lane] + x.operands[position].offset; }

  template <class F>
  void each_lane(F f) {
    for (uint32_t rest = mask; rest; rest &= rest - 1) f(__builtin_ctz(rest));
  }

  // Sets a result to f(lane). All lanes read before any writes.
  template <class F>
  void set(F f, int element = 0) {
    Lanes values, &result = operand(0, element);
    for (int lane = 0; lane < 32; lane++) values[lane] = f(lane);
    if (mask == WHOLE_WARP)
      result = values;
    else
      each_lane([&](int lane) { result[lane] = values[lane]; });
  }

  Bytes locate(Space space, uint64_t address, int count, int alignment);  // checks the bounds and the alignment
  const uint8_t* read(Bytes);                                             // These two check for races.
  void write(Bytes, const void* values);
  void report(const std::string& what);  // notes a fault after which the launch can go on
};

extern "C" int shared_limit;  // in bytes, for one program
extern "C" int profiling;     // whether to count bank conflicts and to log calls

// From runtime.cpp: the live tensor storage that starts at or before `address`, or {0, 0}.
std::pair<uint64_t, uint64_t> storage_before(uint64_t address);
void forget_global_history();
void decode_memory(Instruction&);
void decode_tensor_cores(Instruction&);
double arrival_of_copy(Step&);

template <class To, class From>
To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

inline uint64_t low_bits(uint64_t value, int bits) { return value << (64 - bits) >> (64 - bits); }

inline uint64_t extend(uint64_t value, Type type) {
  return type.kind == 's' ? int64_t(value << (64 - type.bits)) >> (64 - type.bits) : low_bits(value, type.bits);
}

inline double to_real(uint64_t bits, Type type) {
  if (type.kind == 'T') return bit_cast<float>(uint32_t(bits) & ~0x1FFFu);  // tensor cores ignore the last 13 bits
  if (type.kind == 'B') return bit_cast<float>(uint32_t(bits << 16));
  if (type.bits == 16) return bit_cast<_Float16>(uint16_t(bits));
  return type.bits == 32 ? bit_cast<float>(uint32_t(bits)) : bit_cast<double>(bits);
}

// Rounds to the nearest value of `type`.
inline uint64_t from_real(double value, Type type) {
  if (type.bits == 64) return bit_cast<uint64_t>(value);
  if (value != value) return low_bits(~0ull, type.bits - 1);
  const uint32_t single = bit_cast<uint32_t>(float(value));
  if (type.kind == 'T') return (single + 0x1000) & ~0x1FFFu;
  if (type.kind == 'B') return (single + 0x7FFF + (single >> 16 & 1)) >> 16;
  return type.bits == 16 ? bit_cast<uint16_t>(_Float16(value)) : single;
}
