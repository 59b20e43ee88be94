// Runs a launch, one program at a time, behind the few functions of libcuda that Triton calls.
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "cost.h"

enum Order { FORWARD, REVERSE, RANDOM };

extern "C" {
int order = FORWARD;  // of the programs of a launch, and of the warps between two barriers
int shared_limit = 0, profiling = 0;
int launch_error = 0;  // If not 0, every launch fails with this status.
double miss_latency = 260;
}

namespace {

constexpr uint64_t MOST_INSTRUCTIONS = 2'000'000'000;  // for one program; more is taken for an endless loop

struct Kernel {
  const Module* module;
  const Function* function;
};

std::mt19937 generator;
std::set<const Instruction*> reported;  // in this launch
std::string log_text, error;            // The log has a line for each launch, fault and profiled call.
uint64_t counts[UNITS];                 // of this program's instructions, once for each warp

uint64_t special_register(const std::string& name, const Program& program, int thread) {
  const int axis = name.back() - 'x';
  if (name.rfind("%tid.", 0) == 0) return axis ? 0 : thread;
  if (name.rfind("%ntid.", 0) == 0) return axis ? 1 : program.threads;
  if (name.rfind("%ctaid.", 0) == 0) return program.index[axis];
  if (name.rfind("%nctaid.", 0) == 0) return program.grid[axis];
  if (name == "%laneid") return thread % 32;
  throw Fault("not simulated: " + name);
}

Frame new_frame(const Function& function, const Program& program, int warp) {
  Lanes poison;
  memset(&poison, POISON, sizeof poison);
  Frame frame{&function, std::vector<Lanes>(function.registers, poison), std::vector<double>(function.registers),
              std::vector<uint8_t>(32 * function.parameter_bytes, POISON)};
  for (auto [r, value] : function.constants) frame.registers[r].fill(value);
  for (auto& [r, name] : function.special_registers)
    for (int lane = 0; lane < 32; lane++) frame.registers[r][lane] = special_register(name, program, 32 * warp + lane);
  return frame;
}

// Copies the arguments of the call that `caller` has just made, or the results.
void pass(Frame& caller, Frame& callee, bool results) {
  const Instruction& call = caller.function->code[caller.next - 1];
  const auto& list = results ? callee.function->results : callee.function->parameters;
  for (size_t i = 0; i < list.size(); i++)
    for (int lane = 0; lane < 32; lane++) {
      uint8_t* outside = caller.parameter(lane, caller.registers[call.operands.at(!results).registers.at(i)][0]);
      uint8_t* inside = callee.parameter(lane, list[i].offset);
      memcpy(results ? outside : inside, results ? inside : outside, list[i].bytes);
    }
}

// After a branch has split a warp, the lanes that are furthest behind run first, so that they meet the others again.
// Lanes at an instruction for the whole warp wait there.
void choose_lanes(Frame& frame) {
  if (frame.active) frame.parked[frame.next] |= frame.active;
  const auto chosen = std::find_if(frame.parked.begin(), frame.parked.end(), [&](auto& entry) {
    return entry.second == WHOLE_WARP || !frame.function->code.at(entry.first).needs_whole_warp;
  });
  if (chosen == frame.parked.end()) throw Fault("only some lanes reach an instruction for the whole warp");
  std::tie(frame.next, frame.active) = *chosen;
  frame.parked.erase(chosen);
}

void run_instruction(Program& program, Warp& warp) {
  Frame& frame = warp.stack.back();
  if (frame.active != WHOLE_WARP) choose_lanes(frame);
  const Instruction& x = frame.function->code.at(frame.next++);
  Step step{program, warp, frame, x, frame.active};
  if (x.guard >= 0) {
    uint32_t holds = 0;
    for (int lane = 0; lane < 32; lane++) holds |= uint32_t(frame.registers[x.guard][lane] & 1) << lane;
    step.mask &= x.guard_negated ? ~holds : holds;
  }
  try {
    if (x.needs_whole_warp && step.mask && step.mask != WHOLE_WARP) throw Fault("only some lanes run this");
    if (step.mask) x.run(step);
  } catch (const Fault& fault) {
    reported.erase(&x), step.report(fault.what());
    throw;
  }
  counts[x.unit]++, account(step);
  if (x.flow == NEXT || !step.mask) return;
  if (x.flow == WAIT) {
    warp.barrier = &x;
  } else if (x.flow == BRANCH && step.mask == frame.active) {
    frame.next = x.target;
  } else if (x.flow == BRANCH) {
    frame.parked[x.target] |= step.mask, frame.active &= ~step.mask;
  } else if (x.flow == CALL) {
    if (!program.module->functions.count(x.symbol)) throw Fault("not simulated: a call of " + x.symbol);
    Frame callee = new_frame(program.module->functions.at(x.symbol), program, warp.index);
    callee.called_at = warp.clock;
    pass(frame, callee, false);
    warp.stack.push_back(std::move(callee));
  } else if (!(frame.active &= ~step.mask) && frame.parked.empty()) {
    if (warp.stack.size() > 1) pass(warp.stack.end()[-2], frame, true);
    if (warp.stack.size() > 1 && profiling && !warp.index)
      log_text += "call " + frame.function->name + " " + std::to_string(int64_t(warp.clock - frame.called_at)) + "\n";
    warp.stack.pop_back();
  }
}

// Returns the estimated cycles.
double run_program(Program& program, const Function& function, void** arguments) {
  std::vector<Warp> warps(program.threads / 32);
  for (size_t w = 0; w < warps.size(); w++) {
    warps[w].index = w;
    Frame& frame = warps[w].stack.emplace_back(new_frame(function, program, w));
    for (size_t i = 0; i < function.parameters.size(); i++)
      for (int lane = 0; lane < 32; lane++)
        memcpy(frame.parameter(lane, function.parameters[i].offset), arguments[i], function.parameters[i].bytes);
  }
  for (uint64_t executed = 0;; program.now++) {
    const double banks_start = warps[0].clock - program.bank_cycles;
    std::vector<Warp*> running;
    for (Warp& warp : warps) warp.barrier = nullptr, running.push_back(&warp);
    while (!running.empty()) {
      const int choice = order == FORWARD ? 0 : order == REVERSE ? running.size() - 1 : generator() % running.size();
      Warp& warp = *running[choice];
      const auto can_run = [&] { return !warp.barrier && !warp.stack.empty(); };
      for (int turn = 1 << generator() % 10; turn && can_run(); turn--, executed++) run_instruction(program, warp);
      if (!can_run()) running.erase(running.begin() + choice);
      if (executed > MOST_INSTRUCTIONS) throw Fault("the program does not end");
    }
    double clock = banks_start + program.bank_cycles;
    for (Warp& warp : warps) {
      if (warp.barrier != warps[0].barrier) throw Fault("the warps do not all reach the same barrier");
      clock = std::max(clock, warp.clock);
    }
    if (!warps[0].barrier) return clock;
    for (Warp& warp : warps) warp.clock = clock + LATENCY[BARRIER];
  }
}

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
};

void run_launch(const LaunchConfig& config, const Kernel& kernel, void** arguments) {
  const auto [x, y, z] = config.grid;
  Program program{kernel.module, kernel.function->name, {}, config.grid, config.block[0]};
  if (int(program.threads) != kernel.function->threads) throw Fault("the launch has the wrong number of threads");
  if (program.threads > 512) throw Fault("not simulated: more than 16 warps");
  if (int(config.shared_bytes) > shared_limit) throw Fault("the launch asks for too much shared memory");
  if (!x || !y || !z || x >> 31 || y >> 16 || z >> 16) throw Fault("the grid is out of range");
  std::vector<uint64_t> programs(uint64_t(x) * y * z);
  std::iota(programs.begin(), programs.end(), 0);
  if (order == REVERSE) std::reverse(programs.begin(), programs.end());
  if (order == RANDOM) std::shuffle(programs.begin(), programs.end(), generator);
  forget_global_history(), reported.clear();
  double slowest = -1;
  std::string summary;
  for (uint64_t i : programs) {
    program.index = {unsigned(i % x), unsigned(i / x % y), unsigned(i / x / y)};
    program.shared.assign(config.shared_bytes, POISON), program.shared_history.assign(config.shared_bytes, {});
    program.start = ++program.now, program.bank_cycles = 0;
    std::fill_n(counts, UNITS, 0);
    const double cycles = run_program(program, *kernel.function, arguments);
    if (cycles <= slowest) continue;
    summary = std::to_string(int64_t(slowest = cycles)) + " " + std::to_string(program.bank_cycles);
    for (uint64_t count : counts) summary += " " + std::to_string(count);
  }
  log_text += "launch " + program.kernel + " " + std::to_string(programs.size()) + " " +
              std::to_string(program.threads / 32) + " " + summary + "\n";
}

template <class F>
int as_status(F f) {
  try {
    return f(), 0;
  } catch (const std::exception& fault) {
    error = std::string(fault.what()).substr(0, 500);
    return 1;
  }
}

}  // namespace

double arrival_of_copy(Step& s) { return inputs_ready(s) + miss_latency; }

void Step::report(const std::string& what) {
  if (!reported.insert(&x).second) return;
  const auto& files = program.module->files;
  log_text += "fault " + program.kernel + ": " + what + " (" + x.opcode + ", " +
              (files.count(x.file) ? files.at(x.file) : "?") + ":" + std::to_string(x.line) + ", PTX line " +
              std::to_string(x.ptx_line) + ")\n";
}

extern "C" {

const char* take_log() {
  static std::string taken;
  return (taken = std::exchange(log_text, "")).c_str();
}

int cuModuleLoadData(Module** module, const char* ptx) {
  return as_status([&] { *module = new Module(parse(ptx)); });
}
int cuModuleGetFunction(Kernel** kernel, Module* module, const char* name) {
  return as_status([&] { *kernel = new Kernel{module, &module->functions.at(name)}; });
}
int cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, void** arguments, void**) {
  if (launch_error) return error = "simulated error " + std::to_string(launch_error), launch_error;
  return as_status([&] { run_launch(*config, *kernel, arguments); });
}
int cuGetErrorString(int, const char** text) { return *text = error.c_str(), 0; }
int cuCtxGetCurrent(void** context) { return *context = &error, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuPointerGetAttribute(uint64_t* address, int, uint64_t pointer) { return *address = pointer, 0; }
int cuFuncGetAttribute(int* value, int attribute, void*) { return *value = attribute == 0 ? 1024 : 0, 0; }  // threads
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == 81 || attribute == 97 ? shared_limit : 32, 0;  // Only shared memory matters.
}

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuCtxGetDevice);
SUCCEEDS(cuCtxGetLimit);
SUCCEEDS(cuCtxSetCurrent);
SUCCEEDS(cuCtxSetLimit);
SUCCEEDS(cuDevicePrimaryCtxRetain);
SUCCEEDS(cuFuncSetAttribute);
SUCCEEDS(cuFuncSetCacheConfig);
SUCCEEDS(cuModuleUnload);
SUCCEEDS(cuPointerGetAttributes);
}
