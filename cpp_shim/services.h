// What the engine asks of its host. The engine is compiled with this file, so it names nothing of
// torch, and reaches the shim only through the objects that it is given.
#pragma once

#include <functional>
#include <memory>

#include "rust/cxx.h"

namespace rsccl::ffi {

class Store {
 public:
  virtual ~Store() = default;
  virtual void set(rust::Str key, rust::Slice<const uint8_t> value) const = 0;
  virtual bool get(rust::Str key, rust::Vec<uint8_t>& value) const = 0;
  virtual void remove(rust::Str key) const = 0;
};

class Scratch {
 public:
  virtual size_t allocate(size_t bytes) const = 0;

 protected:
  ~Scratch() = default;
};

class Callback {
 public:
  explicit Callback(std::function<void()> body) : body_(std::move(body)) {}
  void run() const { body_(); }

 private:
  std::function<void()> body_;
};

class Interrupt {
 public:
  virtual ~Interrupt() = default;
  virtual bool isRequested() const = 0;
};

}  // namespace rsccl::ffi
