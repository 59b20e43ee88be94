// Loads, stores and asynchronous copies, with their checks.
//
// Two accesses to a byte race if one of them writes, and they come from different warps with no barrier between them or
// from different programs of a launch. That is found whichever runs first. Writing the same value twice is allowed,
// since Triton does so wherever several threads hold one element.
#include "machine.h"

namespace {

struct Storage {
  uint64_t start = 0, bytes = 0;
  std::vector<History> history;
};
std::map<uint64_t, Storage> touched;  // in this launch
Storage nothing, *latest = &nothing;

const char* name_of(Bytes bytes) { return bytes.is_shared ? "shared memory" : "global memory"; }

void load(Step& s) {
  const Type type = s.x.types[0];
  const int size = type.bits / 8, count = size * s.length(0);
  s.each_lane([&](int lane) {
    const uint64_t address = s.address(1, lane);
    const uint8_t* data = s.x.space == IN_PARAMETERS ? s.frame.parameter(lane, address)
                                                     : s.read(s.locate(s.x.space, address, count, count));
    for (int i = 0; i < s.length(0); i++) {
      uint64_t value = 0;
      size == 4 ? memcpy(&value, data + 4 * i, 4) : memcpy(&value, data + size * i, size);
      s.operand(0, i)[lane] = extend(value, type);
    }
  });
}

void store(Step& s) {
  const int size = s.x.types[0].bits / 8, count = size * s.length(1);
  s.each_lane([&](int lane) {
    uint8_t values[32];
    for (int i = 0; i < s.length(1); i++) memcpy(values + size * i, &s.operand(1, i)[lane], size);
    if (s.x.space == IN_PARAMETERS)
      memcpy(s.frame.parameter(lane, s.address(0, lane)), values, count);
    else
      s.write(s.locate(s.x.space, s.address(0, lane), count, count), values);
  });
}

// A copy may write its target and read its source at any time until the wait, so both ends count as accesses.
void start_copy(Step& s) {
  s.each_lane([&](int lane) {
    const int count = s.operand(2)[lane];
    const uint32_t given = s.x.operands.size() > 3 ? s.operand(3)[lane] : count;
    if (given > uint32_t(count)) throw Fault("cp.async reads more bytes than it writes");
    Copy copy{s.locate(IN_SHARED, s.address(0, lane), count, count), {}, 0};
    if (given) s.read(copy.from = s.locate(IN_GLOBAL, s.address(1, lane), given, count));
    for (int i = 0; i < count; i++) {
      History& h = copy.to.history[i];
      if (h.read == s.program.now && h.readers & ~(1 << s.warp.index))
        s.report("race: cp.async overwrites shared memory that another warp reads");
      if (h.written == s.program.now && h.writers & ~(1 << s.warp.index))
        s.report("race: cp.async overwrites shared memory that another warp writes");
      h.in_flight++;
    }
    copy.arrival = arrival_of_copy(s);
    s.warp.copies.back().push_back(copy);
  });
}

void wait_for_copies(Step& s) {
  auto& groups = s.warp.copies;
  if (s.x.operands.empty()) groups.emplace_back();  // wait_all commits first
  const size_t may_remain = s.x.operands.empty() ? 0 : s.operand(0)[0];
  for (; groups.size() > may_remain + 1; groups.pop_front())
    for (const Copy& copy : groups.front()) {
      uint8_t values[16] = {};
      if (copy.from.count) memcpy(values, s.read(copy.from), copy.from.count);
      s.write(copy.to, values);
      for (int i = 0; i < copy.to.count; i++) copy.to.history[i].in_flight--;
      s.warp.clock = std::max(s.warp.clock, copy.arrival);
    }
}

}  // namespace

void forget_global_history() { touched.clear(), latest = &nothing; }

Bytes Step::locate(Space space, uint64_t address, int count, int alignment) {
  if (address % alignment) throw Fault("misaligned address for " + std::to_string(alignment) + " bytes");
  for (int i = 0; profiling && i < count; i += 4) program.words.push_back((address + i) / 4);
  if (space == IN_SHARED || (space == GENERIC && address >> 56 == SHARED_WINDOW >> 56)) {
    const int64_t offset = int64_t(uint32_t(address)) - SHARED_START, size = program.shared.size();
    if (offset < 0 || offset + count > size)
      throw Fault("out of bounds: byte " + std::to_string(offset) + " of " + std::to_string(size) + " shared bytes");
    return {&program.shared[offset], &program.shared_history[offset], count, true};
  }
  if (address - latest->start >= latest->bytes) {
    const auto [start, bytes] = storage_before(address);
    latest = &touched[start];
    latest->start = start, latest->bytes = bytes, latest->history.resize(bytes);
  }
  const uint64_t offset = address - latest->start;
  if (offset >= latest->bytes || offset + count > latest->bytes)
    throw Fault("out of bounds: byte " + std::to_string(offset) + " of a tensor of " + std::to_string(latest->bytes));
  return {reinterpret_cast<uint8_t*>(address), &latest->history[offset], count, false};
}

const uint8_t* Step::read(Bytes bytes) {
  const uint32_t now = program.now, me = 1 << warp.index;
  for (History *h = bytes.history, *end = h + bytes.count; h < end; h++) {
    if (h->written == now && !(h->writers & me))
      report(std::string("race: reads ") + name_of(bytes) + " that another warp writes");
    if (h->in_flight && bytes.is_shared) report("race: reads shared memory before the wait for its cp.async");
    if (!bytes.is_shared) {
      if (h->written && h->written < program.start) report("race: reads what another program writes");
      missed_cache |= h->read <= h->written;
      if (h->read && h->read < program.start) continue;  // Keep the record of the other program's read.
    }
    h->readers = h->read == now ? h->readers | me : me;
    h->read = now;
  }
  return bytes.data;
}

void Step::write(Bytes bytes, const void* values) {
  const uint32_t now = program.now, me = 1 << warp.index;
  const bool changes = memcmp(bytes.data, values, bytes.count);
  for (History *h = bytes.history, *end = h + bytes.count; h < end; h++) {
    const uint32_t writers = h->written == now ? h->writers : 0, readers = h->read == now ? h->readers : 0;
    if (changes && writers & ~me) report(std::string("race: two warps write different values to ") + name_of(bytes));
    if (readers & ~me & ~(changes ? 0 : writers))
      report(std::string("race: writes ") + name_of(bytes) + " that another warp reads");
    if (h->in_flight && x.name != "cp") report("race: writes shared memory before the wait for its cp.async");
    if (!bytes.is_shared && h->read && h->read < program.start) report("race: writes what another program reads");
    if (!bytes.is_shared && changes && h->written && h->written < program.start)
      report("race: two programs write different values");
    h->writers = writers | me;
    h->written = now;
  }
  memcpy(bytes.data, values, bytes.count);
}

void decode_memory(Instruction& x) {
  const bool is_shared = x.has("shared") || x.has("shared::cta");
  const bool is_parameter = x.opcode.find(".param") != std::string::npos;
  x.space = is_shared ? IN_SHARED : x.has("global") ? IN_GLOBAL : is_parameter ? IN_PARAMETERS : GENERIC;
  x.has_result = x.name == "ld";
  x.unit = is_parameter ? FREE : is_shared ? SHARED : x.has_result ? GLOBAL_LOAD : GLOBAL_STORE;
  if (x.has("local") || x.has("const") || x.has("bulk") || x.has("mbarrier")) return;
  if (x.name != "cp")
    x.run = x.has_result ? load : store;
  else if (x.has("commit_group"))
    x.unit = FREE, x.run = [](Step& s) { s.warp.copies.emplace_back(); };
  else if (x.has("wait_group") || x.has("wait_all"))
    x.unit = FREE, x.run = wait_for_copies;
  else
    x.unit = GLOBAL_LOAD, x.run = start_copy;
}
