#include "work.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "errors.h"

namespace rsccl {
namespace {

c10::impl::VirtualGuardImpl cuda() { return c10::impl::VirtualGuardImpl(c10::kCUDA); }

c10d::WorkResult workResult(ffi::Category status) {
  switch (status) {
    case ffi::Category::Fine:
      return c10d::WorkResult::SUCCESS;
    case ffi::Category::Timeout:
      return c10d::WorkResult::TIMEOUT;
    default:
      return c10d::WorkResult::COMM_ERROR;
  }
}

}  // namespace

c10::Stream currentStream(c10::Device device) { return cuda().getStream(device); }

Work::Work(ffi::Work* handle, c10d::OpType type, c10::Device device, StashedTensors stashed)
    : c10d::Work(-1, type), device_(device), stashed_(std::move(stashed)) {
  if (handle != nullptr) {
    handle_ = rust::Box<ffi::Work>::from_raw(handle);
  }
}

Work::~Work() {
  const bool allocatorKnowsStreams = device_.is_cuda() && isTorchMemory();
  if (!handle_ || (allocatorKnowsStreams && isFollowed_)) {
    return;
  }
  if (allocatorKnowsStreams) {
    const auto streams = (*handle_)->streams();
    for (const size_t stream : streams) {
      recordUse(externalStream(device_, stream));
    }
    if (!streams.empty()) {
      return;
    }
  }
  if (poll() == ffi::Category::Pending) {
    (*handle_)->on_finish_aside(std::make_unique<ffi::Callback>([held = std::move(stashed_)] {}));
  }
}

void Work::start(std::unique_ptr<at::RecordFunction> range) {
  isProfiled_ = range != nullptr;
  const bool hasStaged = !stashed_.staged.empty();
  if (device_.is_cpu()) {
    range_ = std::move(range);
    if (poll() != ffi::Category::Pending) {
      conclude();
    } else if (hasStaged || range_) {
      whenFinished(&Work::conclude);
    }
  } else if (hasStaged || !handle_) {
    const auto stream = streamAfter();
    c10::StreamGuard guard(stream);
    stashed_.copyBack();
    recordUse(stream);
    epilogue_.emplace(c10::Event(c10::kCUDA), stream).first.record(stream);
    stashed_.staged.clear();
  }
}

void Work::whenFinished(std::function<void(Work&)> callback) {
  auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
  (*handle_)->on_finish_aside(std::make_unique<ffi::Callback>(
      [self = std::move(self), callback = std::move(callback)] { callback(*self); }));
}

ffi::Category Work::poll() const { return handle_ ? (*handle_)->poll() : ffi::Category::Fine; }

// Does what is left once the engine has finished. Any thread may call it, any number of times.
void Work::conclude() {
  const auto status = poll();
  if (device_.is_cpu()) {
    // Memory may take the GIL when it goes, so it goes after every lock is released.
    StashedTensors spent;
    c10::call_once(copiedBack_, [&] {
      if (status == ffi::Category::Fine) {
        stashed_.copyBack();
      }
      spent.otherMemory = std::move(stashed_.otherMemory);
      spent.staged = std::move(stashed_.staged);
      range_.reset();
    });
  }
  std::unique_lock lock(mutex_);
  if (status_ && !std::exchange(isStatusClaimed_, true)) {
    lock.unlock();
    status_->markCompleted(static_cast<uint8_t>(workResult(status)));
  }
}

bool Work::isCompleted() {
  if (poll() == ffi::Category::Pending || (epilogue_ && !epilogue_->first.query())) {
    return false;
  }
  conclude();
  // A callback that polls would hold up the very future that it waits for.
  return !callbacksToWaitFor() || ffi::is_in_callback();
}

bool Work::isSuccess() const { return exception() == nullptr; }

std::exception_ptr Work::exception() const {
  const auto status = poll();
  try {
    if (status != ffi::Category::Pending && status != ffi::Category::Fine) {
      engine([&] { (*handle_)->wait(0); });
    }
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

int Work::sourceRank() const {
  const int64_t source = handle_ ? (*handle_)->source() : -1;
  TORCH_CHECK(source >= 0, "rsccl: only a finished receive of a CPU tensor has a source rank");
  return static_cast<int>(source);
}

std::vector<at::Tensor> Work::result() {
  return {stashed_.results.begin(), stashed_.results.end()};
}

bool Work::wait(std::chrono::milliseconds timeout) {
  return isProfiled_ ? waitProfiled(timeout) : await(timeout);
}

bool Work::await(std::chrono::milliseconds timeout) {
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<Work>::reclaim_copy(this));
  }
  if (handle_ && (device_.is_cpu() || timeout.count() > 0)) {
    engine([&] { (*handle_)->wait(timeout.count()); });
    conclude();
    // As on gloo, the work's future is complete on return, and its callbacks have run.
    if (const auto* ran = callbacksToWaitFor()) {
      TORCH_CHECK_WITH(DistBackendError, engine([&] { return ran->wait(timeout.count()); }),
                       "rsccl: the wait timed out after ", timeout.count(),
                       " ms: the call has finished, but its future's callbacks have not. "
                       "The group goes on, and the work can be waited for again.");
    }
  }
  synchronize();
  return true;
}

void Work::synchronize() {
  if (device_.is_cpu()) {
    return;
  }
  const auto stream = currentStream(device_);
  orderBefore(stream);
  Storages spent;
  std::lock_guard lock(mutex_);
  // This costs nothing on the stream that allocated a tensor, and delays its reuse on any other.
  recordUse(stream);
  isFollowed_ = true;
  if (isTorchMemory()) {
    spent = std::move(stashed_.otherMemory);
  }
}

void Work::blockCurrentStream() { wait(); }

void Work::orderBefore(c10::Stream stream) {
  if (handle_) {
    engine([&] { (*handle_)->order_stream(reinterpret_cast<size_t>(stream.native_handle())); });
  }
  if (epilogue_) {
    epilogue_->first.block(stream);
  }
}

// A stream on which the work is the last thing.
c10::Stream Work::streamAfter() {
  if (epilogue_) {
    return epilogue_->second;
  }
  if (!handle_) {
    return currentStream(device_);
  }
  size_t own = 0;
  if (engine([&] { return (*handle_)->own_stream(own); })) {
    return externalStream(device_, own);
  }
  const auto stream = cuda().getStreamFromGlobalPool(device_);
  orderBefore(stream);
  return stream;
}

// Memory from elsewhere, by DLPack for one, is safe only while it is held.
bool Work::isTorchMemory() const {
  const auto isTorchs = [](const c10::Storage& storage) { return storage.allocator() != nullptr; };
  return std::ranges::all_of(stashed_.resultMemory, isTorchs) &&
         std::ranges::all_of(stashed_.otherMemory, isTorchs);
}

void Work::recordUse(c10::Stream stream) const {
  for (const auto* storages : {&stashed_.resultMemory, &stashed_.otherMemory}) {
    for (const auto& storage : *storages) {
      cuda().recordDataPtrOnStream(storage.data_ptr(), stream);
    }
  }
}

Work::Future Work::cpuFuture(const c10::TypePtr& type) {
  // A callback that is added to a complete future runs at once, so none may be ahead of it.
  const bool isDue = !handle_ || (poll() != ffi::Category::Pending && (*handle_)->is_next());
  {
    std::lock_guard lock(mutex_);
    if (tensors_) {
      return tensors_;
    }
    tensors_ = c10::make_intrusive<c10::ivalue::Future>(type);
    if (!isDue) {
      callbacksRan_ = ffi::new_latch();
      hasLateFuture_ = true;
    }
  }
  if (isDue) {
    completeCpuFuture();
    return tensors_;
  }
  // Waiting for a future does not pass through here, so asking for one counts as the wait.
  (*handle_)->start_timeout();
  auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
  (*handle_)->on_finish(std::make_unique<ffi::Callback>([self = std::move(self)] {
    const auto open = c10::make_scope_exit([&] { (*self->callbacksRan_)->open(); });
    self->completeCpuFuture();
  }));
  return tensors_;
}

void Work::completeCpuFuture() {
  conclude();
  if (const auto error = exception()) {
    tensors_->setError(error);
  } else {
    tensors_->markCompleted(result());
  }
}

const ffi::Latch* Work::callbacksToWaitFor() const {
  if (!hasLateFuture_ || (*callbacksRan_)->is_open()) {
    return nullptr;
  }
  // This thread may be running one of them.
  return ffi::is_in_callback() && tensors_->completed() ? nullptr : &**callbacksRan_;
}

Work::Future Work::getFutureResult() {
  {
    std::lock_guard lock(mutex_);
    if (status_) {
      return status_;
    }
    status_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  }
  if (poll() == ffi::Category::Pending) {
    whenFinished(&Work::conclude);
  } else {
    conclude();
  }
  return status_;
}

Work::Future Work::getFuture() {
  const auto type = c10::ListType::ofTensors();
  if (device_.is_cpu()) {
    return cpuFuture(type);
  }
  // A CUDA future is complete at once, and carries an event of the current stream to its users.
  auto future = c10::make_intrusive<c10::ivalue::Future>(type, std::vector{device_});
  try {
    c10::StreamGuard guard(streamAfter());
    future->markCompleted(result());
  } catch (const c10::DistError&) {
    future->setError(std::current_exception());
  }
  return future;
}

std::optional<std::chrono::duration<float, std::milli>> Work::duration() const {
  const std::chrono::duration<float, std::milli> taken(handle_ ? (*handle_)->duration_ms() : 0);
  return taken.count() >= 0 ? std::optional(taken) : std::nullopt;
}

float Work::getDuration() const {
  const auto taken = duration();
  TORCH_CHECK(taken,
              "rsccl: only finished work has a duration, and only after "
              "_enable_collectives_timing()");
  return taken->count();
}

uint64_t Work::getSequencenumber() const { return handle_ ? (*handle_)->sequence_number() : 0; }

std::chrono::milliseconds Work::getTimeout() const {
  return std::chrono::milliseconds(handle_ ? (*handle_)->timeout_ms() : 0);
}

}  // namespace rsccl
