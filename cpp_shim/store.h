// Torch's store, as the engine uses it: no call waits for another rank.
#pragma once

#include <optional>
#include <string_view>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "services.h"

namespace rsccl {

// Torch's `get` waits for a key that is missing, also one that its owner removed just after a
// `check`. So torch's own stores are read with a `compareSet` that changes nothing. Any other may
// have no more than `set`, `get` and `add`, and its keys are overwritten in place of being removed.
class Store final : public ffi::Store {
 public:
  explicit Store(c10::intrusive_ptr<c10d::Store> store)
      : store_(std::move(store)), isTorchs_(isTorchs(store_)) {}

  void set(rust::Str key, rust::Slice<const uint8_t> value) const override {
    store_->set(name(key), Bytes(value.begin(), value.end()));
    if (!isTorchs_ && !canCheck(name(key))) {
      store_->add(counter(name(key)), 1);
    }
  }

  bool get(rust::Str key, rust::Vec<uint8_t>& value) const override {
    const Bytes bytes = read(name(key));
    if (bytes == none()) {
      return false;
    }
    for (const uint8_t byte : bytes) {
      value.push_back(byte);
    }
    return true;
  }

  void remove(rust::Str key) const override {
    if (isTorchs_) {
      store_->deleteKey(name(key));
    } else {
      store_->set(name(key), none());
    }
  }

 private:
  using Bytes = std::vector<uint8_t>;

  static std::string name(rust::Str key) { return "rsccl/" + std::string(key); }

  // Counts how often `key` was set, in a store that cannot say whether it has a key.
  static std::string counter(const std::string& key) { return key + "/count"; }

  static Bytes none() { return {'n', 'o', 'n', 'e'}; }

  static bool isTorchs(c10::intrusive_ptr<c10d::Store> store) {
    if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
      store = prefixed->getUnderlyingNonPrefixStore();
    }
    return dynamic_cast<c10d::TCPStore*>(store.get()) ||
           dynamic_cast<c10d::FileStore*>(store.get()) ||
           dynamic_cast<c10d::HashStore*>(store.get());
  }

  Bytes read(const std::string& key) const {
    if (isTorchs_) {
      return store_->compareSet(key, none(), none());
    }
    const bool isSet = canCheck(key) ? store_->check({key}) : store_->add(counter(key), 0) > 0;
    return isSet ? store_->get(key) : none();
  }

  bool canCheck(const std::string& key) const {
    if (!canCheck_) {
      try {
        store_->check({key});
        canCheck_ = true;
      } catch (const std::exception& error) {
        const std::string_view text = error.what();
        if (text.find("pure virtual") == text.npos && !text.starts_with("NotImplementedError")) {
          throw;
        }
        canCheck_ = false;
      }
    }
    return *canCheck_;
  }

  c10::intrusive_ptr<c10d::Store> store_;
  bool isTorchs_;
  // Settled while the group is made, before a second thread can reach the store.
  mutable std::optional<bool> canCheck_;
};

}  // namespace rsccl
