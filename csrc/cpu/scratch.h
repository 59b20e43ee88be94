// Temporary memory for the kernels, from a stack that each thread keeps between calls.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastmc {

// What is taken on this thread while a Scratch lives is given back when it dies.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Uninitialised and aligned to a cache line. Throws std::bad_alloc.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(bytes(size_t(count), sizeof(T)));
  }

  // For tests: fill all memory with NaN as it is taken.
  static void poison(bool enabled);

 private:
  void* bytes(size_t count, size_t item_size);

  struct Stack& stack_;
  size_t block_, used_;
};

}  // namespace fastmc
