#include "cpu/runtime/scratch.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "cpu/runtime/waiting.h"

namespace fastmc {
namespace {

constexpr size_t kCacheLine = 64;
#ifdef __SANITIZE_ADDRESS__
constexpr bool kBlockPerRequest = true;  // so that the sanitizer sees each buffer's end
#else
constexpr bool kBlockPerRequest = false;
#endif
constexpr size_t kMinBlockBytes = size_t(1) << 20;
// Faulting in fresh pages takes longer than most kernels do, so up to this much for each core is cached between calls.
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
  size_t cached_bytes = 0;  // what this arena has added to the pool's total
};

namespace {

// The arenas that no thread is using. If each thread kept its own, a server's idle threads would hold one each. The
// pool has no lock, which a fork could leave locked.
class ArenaPool {
 public:
  // `slot` is where this thread last left an arena. That arena is likeliest to be in its cache, so it is tried first.
  Arena* take(size_t& slot) {
    for (size_t i = 0; i < slots_.size(); ++i, slot = (slot + 1) % slots_.size()) {
      std::atomic<Arena*>& idle = slots_[slot].arena;
      if (!idle.load(std::memory_order_relaxed)) continue;
      if (Arena* arena = idle.exchange(nullptr, std::memory_order_acquire)) return arena;
    }
    return new Arena;
  }

  void give_back(Arena* arena, size_t& slot) {
    trim(*arena);
    for (size_t i = 0; i < slots_.size(); ++i, slot = (slot + 1) % slots_.size()) {
      Arena* none = nullptr;
      if (slots_[slot].arena.compare_exchange_strong(none, arena, std::memory_order_release)) return;
    }
    cached_bytes_ -= arena->cached_bytes;
    delete arena;
  }

  void clear() {
    for (Slot& slot : slots_) {
      const std::unique_ptr<Arena> arena(slot.arena.exchange(nullptr, std::memory_order_acquire));
      if (arena) cached_bytes_ -= arena->cached_bytes;
    }
  }

 private:
  struct alignas(kCacheLine) Slot {
    std::atomic<Arena*> arena{nullptr};
  };

  // Frees the blocks that exceed the arena's limit, or the pool's.
  void trim(Arena& arena) {
    const size_t others = cached_bytes_.load(std::memory_order_relaxed) - arena.cached_bytes;
    const size_t limit = kBlockPerRequest ? 0 : std::min(kMaxCachedBytes, budget_ - std::min(budget_, others));
    size_t bytes = 0, kept = 0;
    while (kept < arena.blocks.size() && bytes + arena.blocks[kept].size <= limit) bytes += arena.blocks[kept++].size;
    arena.blocks.erase(arena.blocks.begin() + kept, arena.blocks.end());
    if (bytes != arena.cached_bytes) cached_bytes_ += bytes - std::exchange(arena.cached_bytes, bytes);
  }

  const size_t budget_ = kMaxCachedBytes * usable_cores();
  std::vector<Slot> slots_{budget_ / kMinBlockBytes};
  std::atomic<size_t> cached_bytes_{0};
};

ArenaPool& pool() {
  static ArenaPool& pool = *new ArenaPool;  // never destroyed, since a thread may still be running at exit
  return pool;
}

// A thread has an arena while any of its scopes is open.
thread_local struct {
  Arena* arena;
  size_t slot;
} borrowed;

Arena& thread_arena() {
  if (!borrowed.arena) borrowed.arena = pool().take(borrowed.slot);
  return *borrowed.arena;
}

}  // namespace

Scratch::Scratch() : arena_(thread_arena()), block_(arena_.block), used_(arena_.used) { ++arena_.depth; }

Scratch::~Scratch() {
  arena_.block = block_;
  arena_.used = used_;
  if (--arena_.depth == 0) pool().give_back(std::exchange(borrowed.arena, nullptr), borrowed.slot);
}

void Scratch::poison(bool enabled) { poisoning = enabled; }

void Scratch::release_cached() { pool().clear(); }

void* Scratch::allocate_bytes(size_t count, size_t item_size) {
  if (count > (SIZE_MAX >> 2) / item_size) throw std::bad_alloc();
  const size_t size = std::max((count * item_size + kCacheLine - 1) / kCacheLine * kCacheLine, kCacheLine);
  auto& [blocks, block, used, depth, cached_bytes] = arena_;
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
