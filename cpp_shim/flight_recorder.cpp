#include "flight_recorder.h"

#include <ATen/EmptyTensor.h>

#include "backend.h"
#include "hidden_symbols.h"
#include "torch_compat.h"

#ifndef RSCCL_TORCH_RECORDS_PLUGINS
#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>
#endif

namespace rsccl {
namespace {

bool isAskedFor() {
  return c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 0) > 0;
}

// Torch's analyser expects a list of equal parts as the one tensor that nccl makes of it.
std::vector<at::Tensor> stacked(const Side& side) {
  const auto& parts = side.tensors;
  const auto isAlike = [&](const at::Tensor& part) { return part.sizes() == parts[0].sizes(); };
  if (!side.isList || parts.empty() || !std::ranges::all_of(parts, isAlike)) {
    return parts.vec();
  }
  auto shape = parts[0].sizes().vec();
  shape.insert(shape.begin(), static_cast<int64_t>(parts.size()));
  return {at::Tensor(at::detail::empty_meta(shape, parts[0].scalar_type()))};
}

}  // namespace

LoggedOperation::LoggedOperation(const Operation& operation)
    : kind(operation.kind),
      peer(operation.peer.value_or(-1)),
      inputs(operation.input.tensors.vec()),
      outputs(operation.output.tensors.vec()) {
  if (kind == ffi::Kind::AllGather) {
    outputs = stacked(operation.output);
  } else if (kind == ffi::Kind::ReduceScatter) {
    inputs = stacked(operation.input);
  } else if (kind != ffi::Kind::Gather && kind != ffi::Kind::Scatter) {
    // Where a rank passes one tensor, torch shows it on both sides.
    inputs = inputs.empty() ? outputs : inputs;
    outputs = outputs.empty() ? inputs : outputs;
  }
}

#ifdef RSCCL_TORCH_RECORDS_PLUGINS

class FlightLog {};

std::shared_ptr<FlightLog> flightLogFor(const ffi::Group&) {
  return isAskedFor() ? std::make_shared<FlightLog>() : nullptr;
}

// Torch makes the entries. It learns of a call's end from the work, and without one it would show
// every blocking call as hung.
Backend::WorkPtr Backend::submitLogged(Batch& batch, CallOptions callOptions) {
  batch.logged.clear();
  callOptions.wantsWork = true;
  return submit(batch, callOptions);
}

#else

namespace {

// The recorder that torch's dump functions read. Torch exports neither it nor its methods, and the
// header's `get` would make a second one. A mangled name pins the signature that is used here.
struct TorchRecorder {
  using State = c10d::FlightRecorder<c10::Event>;
  using Name = std::tuple<std::string, std::string>;
  using Tensors = std::vector<at::Tensor>;

  static const TorchRecorder* find() {
    static constexpr std::string_view names[] = {
        "_ZN4c10d14FlightRecorderIN3c105EventEE3getEv",
        "_ZN4c10d14FlightRecorderIN3c105EventEE22recordWithResetEnabledEmRKSt5tupleIJNSt7__cxx1112b"
        "asic_stringIcSt11char_traitsIcESaIcEEESA_EEmmmSA_RKSt6vectorIN2at6TensorESaISG_EESK_PS2_SL"
        "_NSt6chrono8durationIlSt5ratioILl1ELl1000EEEESt10shared_ptrINS_18ProcessGroupStatusEEb",
        "_ZNK4c10d14FlightRecorderIN3c105EventEE12getIdxFromIdEmm"};
    const auto found = findHiddenFunctions(reinterpret_cast<void*>(&c10d::dump_fr_trace), names);
    if (found.empty()) {
      TORCH_WARN(
          "rsccl: torch's flight recorder will not see rsccl's calls, because this build of "
          "libtorch_cpu.so has no symbols for it; use torch 2.15 or later, or `rsccl trace`");
      return nullptr;
    }
    return new TorchRecorder{*reinterpret_cast<State* (*)()>(found[0])(),
                             reinterpret_cast<decltype(record)>(found[1]),
                             reinterpret_cast<decltype(indexOf)>(found[2])};
  }

  State& state;
  State::TraceIdentifier (*record)(State*, size_t group, const Name&, size_t collective,
                                   size_t transfer, size_t operation, std::string title,
                                   const Tensors& inputs, const Tensors& outputs, c10::Event* start,
                                   c10::Event* end, std::chrono::milliseconds timeout,
                                   std::shared_ptr<c10d::ProcessGroupStatus>, bool isTransfer);
  size_t (*indexOf)(const State*, size_t id, size_t resetEpoch);
};

// Gloo's groups are in the same recorder, and count from zero.
constexpr size_t kFirstGroupId = 1'000'000;
constexpr int64_t kDumpHookId = -1;

bool isTransfer(ffi::Kind kind) { return kind == ffi::Kind::Send || kind == ffi::Kind::Recv; }

// As torch's analyser spells it.
std::string titleOf(const LoggedOperation& operation, int rank) {
  switch (operation.kind) {
    case ffi::Kind::Send:
      return c10::str("send ", rank, "->", operation.peer);
    case ffi::Kind::Recv:
      return c10::str("recv ", rank, "<-", operation.peer);
    case ffi::Kind::Barrier:
      return "all_reduce_barrier";
    default:
      return std::string(ffi::operation_name(operation.kind));
  }
}

// The first failure is the cause of the others. Stacks are left out: reading them takes the GIL,
// which a stuck thread may hold, and the group's GPU work is stopped only after this.
void dumpOnce(int globalRank) {
  static c10::once_flag dumped;
  c10::call_once(dumped, [&] {
    try {
      c10d::DebugInfoWriter::getWriter(globalRank).write(c10d::dump_fr_trace(true, false, false));
    } catch (const std::exception& error) {
      TORCH_WARN("rsccl: torch's flight recorder could not be written: ", error.what());
    }
  });
}

}  // namespace

class FlightLog {
 public:
  // What one call has in the recorder.
  struct Entries {
    std::vector<TorchRecorder::State::TraceIdentifier> ids;
    std::optional<int64_t> collective;
  };

  explicit FlightLog(const TorchRecorder& torch) : torch_(torch) {}

  Entries begin(Backend& backend, const std::vector<LoggedOperation>& operations,
                std::chrono::milliseconds timeout) {
    // Torch names and describes a backend only after making it.
    const TorchRecorder::Name name(backend.getGroupUid(), backend.getGroupDesc());
    const bool isCollective = !isTransfer(operations[0].kind);
    const size_t collective = backend.getSequenceNumberForGroup() + isCollective;
    const size_t transfer = transfers_ += !isCollective;
    Entries entries;
    {
      std::lock_guard lock(torch_.state.mutex_);
      if (operations_ == 0) {
        torch_.state.pg_name_to_ranks_[name] = backend.getBackendOptions()->global_ranks_in_group;
        torch_.state.all_pg_status_[id_] = status_;
      }
      if (isCollective) {
        entries.collective = status_->lastEnqueuedSeq = static_cast<int64_t>(collective);
      }
    }
    // Not under the lock: torch takes the GIL to note the stack.
    const auto record = [&](const std::string& title, const auto& inputs, const auto& outputs) {
      entries.ids.push_back(torch_.record(&torch_.state, id_, name, collective, transfer,
                                          ++operations_, backend.getBackendName() + ":" + title,
                                          inputs, outputs, nullptr, nullptr, timeout, status_,
                                          !isCollective));
    };
    for (const auto& operation : operations) {
      record(titleOf(operation, backend.getRank()), operation.inputs, operation.outputs);
    }
    if (operations.size() > 1) {
      record("coalesced", TorchRecorder::Tensors(), TorchRecorder::Tensors());
    }
    return entries;
  }

  // A call that fails is never retired, so that a dump shows where the group stood.
  void retire(const Entries& entries, bool hasRun) {
    const auto now = c10::getTime();
    std::lock_guard lock(torch_.state.mutex_);
    for (const auto& [id, epoch] : entries.ids) {
      auto& entry = torch_.state.entries_[torch_.indexOf(&torch_.state, *id, *epoch)];
      // Otherwise a later call has taken its place.
      if (entry.id_ == id && entry.reset_epoch_ == epoch) {
        entry.retired_ = true;
        if (hasRun) {
          entry.time_discovered_started_ = entry.time_discovered_completed_ = now;
        }
      }
    }
    if (hasRun && entries.collective > status_->lastCompletedSeq) {
      status_->lastCompletedSeq = *entries.collective;
    }
  }

 private:
  static inline std::atomic<size_t> nextId_ = kFirstGroupId;

  const TorchRecorder& torch_;
  const size_t id_ = nextId_++;
  const std::shared_ptr<c10d::ProcessGroupStatus> status_ =
      std::make_shared<c10d::ProcessGroupStatus>();
  std::atomic<size_t> transfers_ = 0;
  std::atomic<size_t> operations_ = 0;
};

std::shared_ptr<FlightLog> flightLogFor(const ffi::Group& group) {
  if (!isAskedFor()) {
    return nullptr;
  }
  static const TorchRecorder* const torch = TorchRecorder::find();
  if (torch == nullptr || !torch->state.enabled_) {
    return nullptr;
  }
  if (c10d::getCvarBool({"TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"}, true)) {
    const auto membership = group.membership();
    const auto rank = static_cast<int>(membership.global_ranks[membership.rank]);
    group.add_abort_hook(kDumpHookId, std::make_unique<ffi::Callback>([rank] { dumpOnce(rank); }));
  }
  return std::make_shared<FlightLog>(*torch);
}

Backend::WorkPtr Backend::submitLogged(Batch& batch, CallOptions callOptions) {
  const auto timeout = callOptions.timeout.count() < 0 ? options_->timeout : callOptions.timeout;
  const auto entries = flightLog_->begin(*this, std::exchange(batch.logged, {}), timeout);
  // A blocking CUDA call returns before it has run, and only its work tells when it has.
  callOptions.wantsWork |= batch.device && batch.device->is_cuda();
  WorkPtr work;
  try {
    work = submit(batch, callOptions);
  } catch (...) {
    // A call that was refused holds nobody up.
    if (group_->is_usable()) {
      flightLog_->retire(entries, false);
    }
    throw;
  }
  if (!work) {
    flightLog_->retire(entries, true);
    return nullptr;
  }
  work->getFutureResult()->addCallback(
      [log = flightLog_, entries](c10::ivalue::Future& result) {
        if (result.value().toInt() == static_cast<int64_t>(c10d::WorkResult::SUCCESS)) {
          log->retire(entries, true);
        }
      },
      /*uses_future=*/true);
  return work;
}

#endif

}  // namespace rsccl
