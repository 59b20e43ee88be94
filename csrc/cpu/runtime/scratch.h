// Temporary memory for the kernels. A thread borrows an arena for the length of a call, and allocates from it in stack
// order. Between calls the arenas wait in a pool of bounded size.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastmc {

// A scope in the arena of the thread that creates it. Everything that this thread allocates while the scope lives, even
// through an outer Scratch, is freed when the scope ends.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Returns uninitialised memory, aligned to a cache line. Throws std::bad_alloc.
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(size_t(count), sizeof(T)));
  }

  // Makes every allocation start full of NaN, so that tests notice a read of uninitialised memory.
  static void poison(bool enabled);

  // Frees the arenas that no thread is using, so that a benchmark can count all of a call's scratch.
  static void release_cached();

 private:
  void* allocate_bytes(size_t count, size_t item_size);

  struct Arena& arena_;
  size_t block_, used_;  // the top of the arena when this scope began
};

}  // namespace fastmc
