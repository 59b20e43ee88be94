#include "cpu/scratch.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

namespace fastmc {
namespace {

constexpr size_t kLine = 64;
#ifdef __SANITIZE_ADDRESS__
constexpr bool kBlockPerRequest = true;  // so that the sanitizer sees each buffer's end
#else
constexpr bool kBlockPerRequest = false;
#endif
constexpr size_t kSmallestBlock = size_t(1) << 20;
// Fresh pages cost more than most kernels do, so a thread keeps this much between calls.
constexpr size_t kMostKept = size_t(32) << 20;

std::atomic<bool> poisoning{false};

struct Block {
  std::unique_ptr<char, decltype(&std::free)> memory;
  size_t size;
};

Block new_block(size_t size) {
  Block block{{static_cast<char*>(std::aligned_alloc(kLine, size)), &std::free}, size};
  if (!block.memory) throw std::bad_alloc();
  return block;
}

}  // namespace

struct Stack {
  std::vector<Block> blocks;
  size_t block = 0, used = 0;  // the top: `used` bytes into blocks[block]
  int depth = 0;
};

static Stack& this_threads_stack() {
  thread_local Stack stack;
  return stack;
}

Scratch::Scratch() : stack_(this_threads_stack()), block_(stack_.block), used_(stack_.used) { ++stack_.depth; }

Scratch::~Scratch() {
  stack_.block = block_;
  stack_.used = used_;
  if (--stack_.depth > 0) return;
  size_t total = 0, kept = 0;
  while (!kBlockPerRequest && kept < stack_.blocks.size() && (total += stack_.blocks[kept].size) <= kMostKept) ++kept;
  stack_.blocks.erase(stack_.blocks.begin() + kept, stack_.blocks.end());
}

void Scratch::poison(bool enabled) { poisoning = enabled; }

void* Scratch::bytes(size_t count, size_t item_size) {
  if (count > (SIZE_MAX >> 2) / item_size) throw std::bad_alloc();
  const size_t size = std::max((count * item_size + kLine - 1) / kLine * kLine, kLine);
  auto& [blocks, block, used, depth] = stack_;
  if (used > 0 && used + size > blocks[block].size) {
    ++block;
    used = 0;
  }
  if (block == blocks.size()) {
    blocks.push_back(new_block(kBlockPerRequest ? size : std::max(size, kSmallestBlock)));
  } else if (kBlockPerRequest || blocks[block].size < size) {
    blocks[block] = new_block(size);
  }
  char* memory = blocks[block].memory.get() + used;
  used += size;
  if (poisoning.load(std::memory_order_relaxed)) std::memset(memory, 0xFF, size);
  return memory;
}

}  // namespace fastmc
