// One group of ranks as torch sees it, for CPU and CUDA tensors alike.
#pragma once

#include <condition_variable>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "batch.h"
#include "options.h"
#include "work.h"

namespace rsccl {

class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Ptr = c10::intrusive_ptr<c10d::Backend>;
  using OptionsPtr = c10::intrusive_ptr<c10d::Backend::Options>;
  using Milliseconds = std::chrono::milliseconds;
  using List = std::vector<at::Tensor>;
  using Lists = std::vector<List>;

  // `name` is the one that the program asked for.
  Backend(std::string name, rust::Box<ffi::Group> group, const rsccl::Options& options);
  ~Backend() override;

  static c10::intrusive_ptr<Backend> join(std::string name, c10::intrusive_ptr<c10d::Store> store,
                                          ffi::Membership membership,
                                          const rsccl::Options& options);

  const ffi::Group& group() const { return *group_; }

  // operations.cpp
  WorkPtr allreduce(List&, const c10d::AllreduceOptions&) override;
  WorkPtr allreduce_coalesced(List&, const c10d::AllreduceCoalescedOptions&) override;
  WorkPtr reduce(List&, const c10d::ReduceOptions&) override;
  WorkPtr broadcast(List&, const c10d::BroadcastOptions&) override;
  WorkPtr allgather(Lists&, List&, const c10d::AllgatherOptions&) override;
  WorkPtr _allgather_base(at::Tensor&, at::Tensor&, const c10d::AllgatherOptions&) override;
  WorkPtr allgather_coalesced(Lists&, List&, const c10d::AllgatherOptions&) override;
  WorkPtr allgather_into_tensor_coalesced(List&, List&, const c10d::AllgatherOptions&) override;
  WorkPtr gather(Lists&, List&, const c10d::GatherOptions&) override;
  WorkPtr gather_single(at::Tensor&, at::Tensor&, const c10d::GatherOptions&) RSCCL_NEWER_OVERRIDE;
  WorkPtr scatter(List&, Lists&, const c10d::ScatterOptions&) override;
  WorkPtr reduce_scatter(List&, Lists&, const c10d::ReduceScatterOptions&) override;
  WorkPtr _reduce_scatter_base(at::Tensor&, at::Tensor&,
                               const c10d::ReduceScatterOptions&) override;
  WorkPtr reduce_scatter_tensor_coalesced(List&, List&, const c10d::ReduceScatterOptions&) override;
  WorkPtr alltoall(List&, List&, const c10d::AllToAllOptions&) override;
  WorkPtr alltoall_base(at::Tensor&, at::Tensor&, std::vector<int64_t>&, std::vector<int64_t>&,
                        const c10d::AllToAllOptions&) override;
  WorkPtr send(List&, int peer, int tag) override;
  WorkPtr recv(List&, int peer, int tag) override;
  WorkPtr recvAnysource(List&, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions&) override;
  void monitoredBarrier(const c10d::BarrierOptions&, bool waitAllRanks) override;

  // sparse.cpp
  WorkPtr allreduce_sparse(List&, const c10d::AllreduceOptions&) override;

  // submit.cpp
  // Code written for gloo expects batch_isend_irecv to give a work for each operation.
  bool supportsCoalescing() const override { return name_ != "gloo"; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;
  void registerOnCompletionHook(std::function<void(std::shared_ptr<c10d::WorkInfo>)>&&) override;
  void waitForPendingWorks() override;

  // backend.cpp
  const std::string getBackendName() const override { return name_; }
  OptionsPtr getBackendOptions() override { return options_; }
  bool supportsSplitting() const override { return true; }
  Ptr split(const c10::intrusive_ptr<c10d::Store>&, const std::vector<int>& ranks,
            const OptionsPtr&) override;
  bool supportsShrinking() const override { return true; }
  Ptr shrink(const std::vector<int64_t>& excluded, int flags, const OptionsPtr&) override;
  void eagerConnectSingleDevice(at::Device device) override;
  void setTimeout(Milliseconds timeout) override;
  void addEphemeralTimeout(const Milliseconds& timeout) RSCCL_NEWER_OVERRIDE;
  // All ranks count from zero.
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return group_->sequence_number(); }
  void enableCollectivesTiming() override;
  bool collectivesTimingEnabled() const RSCCL_NEWER_OVERRIDE { return isTimed_; }
  void enableNanCheck(bool isOn) { checksNan_ = isOn; }
  bool supportsAbortHooks() const RSCCL_NEWER_OVERRIDE { return true; }
  void registerAbortHook(int64_t id, std::function<void()> hook) RSCCL_NEWER_OVERRIDE;
  void unregisterAbortHook(int64_t id) RSCCL_NEWER_OVERRIDE { group_->remove_abort_hook(id); }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

  // reforming.cpp
  // Its rank and size are those of `membership` until it is first re-formed.
  static c10::intrusive_ptr<Backend> unformed(std::string name,
                                              c10::intrusive_ptr<c10d::Store> store,
                                              const ffi::Membership& membership,
                                              const rsccl::Options& options);
  // `keepWaiting` ends the attempt by throwing.
  void reform(const ffi::Reform& reform, const std::function<void()>& keepWaiting);
  // How often it has been re-formed.
  uint64_t epoch() const { return epoch_; }
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  WorkPtr reconfigure(const c10d::ReconfigureOptions&) override;
#endif
  bool isInitialized() RSCCL_NEWER_OVERRIDE { return !isUnformed_; }
  void suspend() RSCCL_NEWER_OVERRIDE;
  void resume() RSCCL_NEWER_OVERRIDE;
  std::unordered_map<std::string, uint64_t> getMemoryStats() RSCCL_NEWER_OVERRIDE;

  // estimates.cpp
#ifdef RSCCL_TORCH_ESTIMATES_PLUGINS
  bool supportsTimeEstimation() const override { return true; }
#endif
  void startTimeEstimate() RSCCL_NEWER_OVERRIDE;
  float endTimeEstimate() RSCCL_NEWER_OVERRIDE;

#ifdef C10D_BACKEND_HAS_WINDOW
  // window.cpp
  bool supportsWindow() const override { return true; }
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>&) override;
#endif

  // registry.cpp
  // Does nothing after the first call for a device. All ranks call it together.
  void publishComm(c10::DeviceIndex index);

  struct CallOptions {
    c10d::OpType type;
    bool isAsync;
    Milliseconds timeout = c10d::kUnsetTimeout;
    // A blocking call returns its work too.
    bool wantsWork = false;
  };

  // Submits the operations, or adds them to the batch that this thread is coalescing.
  WorkPtr run(c10::ArrayRef<Operation> operations, const CallOptions& callOptions);

 private:
  void connect(at::Device device);
  std::optional<at::Device> deviceToConnect(const c10d::BarrierOptions&);
  WorkPtr runNow(c10::ArrayRef<Operation> operations, const CallOptions& callOptions);
  void add(Batch& batch, c10::ArrayRef<Operation> operations) const;
  WorkPtr submit(Batch& batch, const CallOptions& callOptions);
  WorkPtr submitLogged(Batch& batch, CallOptions callOptions);
  WorkPtr submitProfiled(Batch& batch, const CallOptions& callOptions, at::StepCallbacks callbacks);
  WorkPtr launch(Batch& batch, const CallOptions& callOptions,
                 std::unique_ptr<at::RecordFunction> range);
  WorkPtr estimate(Batch& batch, const CallOptions& callOptions);
  void setPlace(size_t rank, size_t size);
  void callHookAfter(Work& work);
  std::optional<Batch> takeCoalesced();
  void keepCoalesced(Batch batch);

  const std::string name_;
  const rust::Box<ffi::Group> group_;
  const c10::intrusive_ptr<rsccl::Options> options_;
  const std::shared_ptr<FlightLog> flightLog_ = flightLogFor(*group_);
  std::atomic<bool> isTimed_ = false;
  std::atomic<bool> checksNan_ = false;
  std::atomic<bool> hasOfferedToConnect_ = false;
  std::atomic<bool> isUnformed_ = false;
  std::atomic<uint64_t> epoch_ = 0;
  // The thread whose calls are only estimated, and their sum. That is negative if one had none.
  std::atomic<std::thread::id> estimating_;
  float estimatedMicroseconds_ = 0;
  int windowsMade_ = 0;
  // A bit for each device.
  std::atomic<uint64_t> published_ = 0;

  std::mutex mutex_;
  std::unordered_map<std::thread::id, Batch> coalesced_;
  std::atomic<size_t> coalescingThreads_ = 0;
  size_t hooksOwed_ = 0;
  std::condition_variable hookRan_;
  Ptr lastChild_;
  c10::intrusive_ptr<c10d::Store> lastPassedSplit_;
};

}  // namespace rsccl
