// A PTX module after parsing.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

// Something that would crash a GPU, or that the simulator does not know. It ends the launch.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr uint64_t SHARED_START = 1024;            // the address of a program's first byte of shared memory
constexpr uint64_t SHARED_WINDOW = 0x7Eull << 56;  // added to a shared address to make it a generic one

struct Type {
  char kind = 0;  // b, u, s and f as in PTX; B is bfloat16, T is TF32, and p is a predicate
  int bits = 0;   // of one element
  int count = 1;  // 2 for a packed pair
  bool is_float() const { return kind == 'f' || kind == 'B' || kind == 'T'; }
};

// Numbers and special registers get a register too, so every operand is a list of registers.
struct Operand {
  std::vector<int> registers;
  int64_t offset = 0;  // of an address
  bool is_address = false, negated = false;
};

struct Step;
struct Function;

enum Unit { ARITHMETIC, SPECIAL, SHUFFLE, SHARED, GLOBAL_LOAD, GLOBAL_STORE, TENSOR, BARRIER, FREE, UNITS };
enum Flow { NEXT, BRANCH, CALL, RETURN, WAIT };
enum Space { GENERIC, IN_GLOBAL, IN_SHARED, IN_PARAMETERS };

struct Instruction {
  std::string opcode, name, symbol;  // for example "ld.global.b32" and "ld"; `symbol` is a label or a callee
  std::vector<Type> types;
  std::vector<Operand> operands;
  int guard = -1, file = 0, line = 0, ptx_line = 0;
  bool guard_negated = false;

  // Set by `decode`.
  void (*run)(Step&) = nullptr;
  Flow flow = NEXT;
  Unit unit = ARITHMETIC;
  Space space = GENERIC;
  bool needs_whole_warp = false, has_result = true, flushes = false;
  int variant = 0, target = 0;

  bool has(const std::string& modifier) const { return (opcode + ".").find("." + modifier + ".") != std::string::npos; }
};

struct Parameter {
  int offset, bytes;
};

struct Function {
  std::string name;
  std::vector<Instruction> code;
  std::vector<Parameter> parameters, results;
  std::vector<std::pair<int, uint64_t>> constants;
  std::vector<std::pair<int, std::string>> special_registers;
  int registers = 0, parameter_bytes = 0, threads = 0;
};

struct Module {
  std::map<std::string, Function> functions;
  std::map<int, std::string> files;
};

Module parse(const std::string& text);
void decode(Instruction&);
