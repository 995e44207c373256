#pragma once

#include <cstddef>
#include <memory>

namespace host_simt {

/// A stack of its own, on which `body` runs between resume() and its next suspend(). It never
/// returns. For x86-64: swapcontext() is portable, but makes a system call at each switch.
class Fibre {
 public:
  explicit Fibre(void (*body)());

  void resume();
  static void suspend();

 private:
  static constexpr size_t kStackBytes = 256 << 10;
  static void start();

  void (*body_)();
  std::unique_ptr<char[]> stack_{new char[kStackBytes]};
  void* stack_pointer_;
};

}  // namespace host_simt
