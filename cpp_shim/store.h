// Torch's store, as the engine uses it.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "services.h"

namespace rsccl {

class Store final : public ffi::Store {
 public:
  explicit Store(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(rust::Str key, rust::Slice<const uint8_t> value) const override {
    store_->set(name(key), std::vector<uint8_t>(value.begin(), value.end()));
  }

  bool get(rust::Str key, rust::Vec<uint8_t>& value) const override {
    if (!store_->check({name(key)})) {
      return false;
    }
    for (const uint8_t byte : store_->get(name(key))) {
      value.push_back(byte);
    }
    return true;
  }

  void remove(rust::Str key) const override { store_->deleteKey(name(key)); }

 private:
  static std::string name(rust::Str key) { return "rsccl/" + std::string(key); }

  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace rsccl
