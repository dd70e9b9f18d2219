// Turns the engine's errors, and Ctrl-C, into the exceptions that torch's callers expect.
#pragma once

#include <exception>

#include "rsccl-bridge/src/ffi.rs.h"

namespace rsccl {

class CtrlC final : public ffi::Interrupt {
 public:
  bool isRequested() const override;
};

[[noreturn]] void raise(const rust::Error& error);

// Throws what Python's SIGINT handler raised while this thread was in the engine, if anything.
void raiseInterrupt();

// Every engine call that can fail or wait goes through this.
template <typename Call>
auto engine(Call&& call) {
  try {
    return call();
  } catch (const rust::Error& error) {
    raise(error);
  }
}

}  // namespace rsccl
