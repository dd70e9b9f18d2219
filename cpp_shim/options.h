// rsccl.Options. Torch's split_group needs it to be one of its own option types.
#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <variant>

#include "rsccl-bridge/src/ffi.rs.h"
#include "torch_compat.h"

namespace rsccl {

struct Options final : c10d::Backend::Options {
  using NcclConfig = std::map<std::string, std::variant<int64_t, std::string>>;

  Options() : c10d::Backend::Options("rsccl") {}

  c10::intrusive_ptr<c10d::Backend::Options> clone() const RSCCL_NEWER_OVERRIDE {
    return c10::make_intrusive<Options>(*this);
  }

  ffi::Options forEngine() const {
    ffi::Options options{
        algorithm.value_or(""),
        deterministic,
        highPriorityStream || c10d::getCvarBool({"TORCH_NCCL_HIGH_PRIORITY"}, false),
        sharedMemoryBytes.value_or(-1),
        {},
        localTransport.value_or(""),
        networkTransport.value_or(""),
        compression.value_or("")};
    for (const auto& [name, value] : ncclConfig) {
      options.nccl.push_back({name, std::visit([](auto& v) { return c10::str(v); }, value)});
    }
    return options;
  }

  std::optional<std::string> algorithm;
  bool deterministic = false;
  bool highPriorityStream = false;
  std::optional<int64_t> sharedMemoryBytes;
  NcclConfig ncclConfig;
  std::optional<std::string> localTransport, networkTransport, compression;
  // Only the options of torch's nccl set these.
  bool lazyInit = false;
  bool rendezvousInGroup = false;
};

// A copy of `given`, which may be another backend's options, as ours. It takes the GIL.
c10::intrusive_ptr<Options> translate(const c10::intrusive_ptr<c10d::Backend::Options>& given);

}  // namespace rsccl
