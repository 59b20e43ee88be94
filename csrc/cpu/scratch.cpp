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

constexpr size_t kCacheLine = 64;
#ifdef __SANITIZE_ADDRESS__
constexpr bool kBlockPerRequest = true;  // so that the sanitizer sees each buffer's end
#else
constexpr bool kBlockPerRequest = false;
#endif
constexpr size_t kMinBlockBytes = size_t(1) << 20;
// Faulting in fresh pages takes longer than most kernels do, so a thread caches this much between calls.
constexpr size_t kMaxCachedBytes = size_t(32) << 20;

std::atomic<bool> poisoning{false};

struct Block {
  std::unique_ptr<char, decltype(&std::free)> memory;
  size_t size;
};

Block new_block(size_t size) {
  Block block{{static_cast<char*>(std::aligned_alloc(kCacheLine, size)), &std::free}, size};
  if (!block.memory) throw std::bad_alloc();
  return block;
}

}  // namespace

struct Arena {
  std::vector<Block> blocks;
  size_t block = 0, used = 0;  // the top: `used` bytes into blocks[block]
  int depth = 0;
};

static Arena& thread_arena() {
  thread_local Arena arena;
  return arena;
}

Scratch::Scratch() : arena_(thread_arena()), block_(arena_.block), used_(arena_.used) { ++arena_.depth; }

Scratch::~Scratch() {
  arena_.block = block_;
  arena_.used = used_;
  if (--arena_.depth > 0) return;
  // The outermost scope has ended, so free the blocks that exceed the limit.
  size_t total = 0, cached = 0;
  while (!kBlockPerRequest && cached < arena_.blocks.size() && (total += arena_.blocks[cached].size) <= kMaxCachedBytes)
    ++cached;
  arena_.blocks.erase(arena_.blocks.begin() + cached, arena_.blocks.end());
}

void Scratch::poison(bool enabled) { poisoning = enabled; }

void* Scratch::allocate_bytes(size_t count, size_t item_size) {
  if (count > (SIZE_MAX >> 2) / item_size) throw std::bad_alloc();
  const size_t size = std::max((count * item_size + kCacheLine - 1) / kCacheLine * kCacheLine, kCacheLine);
  auto& [blocks, block, used, depth] = arena_;
  if (used > 0 && used + size > blocks[block].size) {
    ++block;
    used = 0;
  }
  if (block == blocks.size()) {
    blocks.push_back(new_block(kBlockPerRequest ? size : std::max(size, kMinBlockBytes)));
  } else if (kBlockPerRequest || blocks[block].size < size) {
    blocks[block] = new_block(size);
  }
  char* memory = blocks[block].memory.get() + used;
  used += size;
  if (poisoning.load(std::memory_order_relaxed)) std::memset(memory, 0xFF, size);
  return memory;
}

}  // namespace fastmc
