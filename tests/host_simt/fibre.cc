#include "fibre.h"

#include <sanitizer/common_interface_defs.h>

/// Pushes the registers that a call preserves, changes stacks, and pops those of the other side.
extern "C" void host_simt_switch(void** from, void* to);
asm(R"(
  .pushsection .text
  host_simt_switch:
  .irp register, rbx, rbp, r12, r13, r14, r15
    push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
    pop %\register
  .endr
  ret
  .popsection
)");

namespace host_simt {
namespace {

Fibre* running;

struct {
  void* stack_pointer;
  const void* bottom;
  size_t bytes;
} caller;

}  // namespace

Fibre::Fibre(void (*body)()) : body_(body) {
  // Six registers, where to go, and a word that aligns the stack as a call would.
  auto* frame = reinterpret_cast<void (**)()>(stack_.get() + kStackBytes) - 8;
  frame[6] = start;
  frame[7] = nullptr;
  stack_pointer_ = static_cast<void*>(frame);
}

void Fibre::start() {
  __sanitizer_finish_switch_fiber(nullptr, &caller.bottom, &caller.bytes);
  running->body_();
}

void Fibre::resume() {
  running = this;
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, stack_.get(), kStackBytes);
  host_simt_switch(&caller.stack_pointer, stack_pointer_);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Fibre::suspend() {
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, caller.bottom, caller.bytes);
  host_simt_switch(&running->stack_pointer_, caller.stack_pointer);
  __sanitizer_finish_switch_fiber(fake_stack, &caller.bottom, &caller.bytes);
}

}  // namespace host_simt
