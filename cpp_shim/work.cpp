#include "work.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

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

Work::Work(ffi::Work* handle, c10d::OpType type, c10::Device device, Holdings holdings)
    : c10d::Work(-1, type), device_(device), holdings_(std::move(holdings)) {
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
    (*handle_)->on_finish(std::make_unique<ffi::Callback>([held = std::move(holdings_)] {}));
  }
}

void Work::start(std::unique_ptr<at::RecordFunction> range) {
  isProfiled_ = range != nullptr;
  const bool hasStandIns = !holdings_.standIns.empty();
  if (device_.is_cpu()) {
    range_ = std::move(range);
    if (poll() != ffi::Category::Pending) {
      conclude();
    } else if (hasStandIns || range_) {
      whenFinished(&Work::conclude);
    }
  } else if (hasStandIns || !handle_) {
    const auto stream = streamAfter();
    c10::StreamGuard guard(stream);
    holdings_.copyBack();
    recordUse(stream);
    epilogue_.emplace(c10::Event(c10::kCUDA), stream).first.record(stream);
    holdings_.standIns.clear();
  }
}

void Work::whenFinished(std::function<void(Work&)> callback) {
  auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
  (*handle_)->on_finish(std::make_unique<ffi::Callback>(
      [self = std::move(self), callback = std::move(callback)] { callback(*self); }));
}

ffi::Category Work::poll() const { return handle_ ? (*handle_)->poll() : ffi::Category::Fine; }

// Does what is left once the engine has finished. Any thread may call it, any number of times.
void Work::conclude() {
  const auto status = poll();
  if (device_.is_cpu()) {
    // Tensors may take the GIL when they go, so they go after every lock is released.
    Holdings spent;
    c10::call_once(copiedBack_, [&] {
      if (status == ffi::Category::Fine) {
        holdings_.copyBack();
      }
      spent.others = std::move(holdings_.others);
      spent.standIns = std::move(holdings_.standIns);
      range_.reset();
    });
  }
  const auto claim = [&](Promise& promise) {
    std::lock_guard lock(mutex_);
    return promise.future && !std::exchange(promise.isClaimed, true);
  };
  if (claim(status_)) {
    status_.future->markCompleted(static_cast<uint8_t>(workResult(status)));
  }
  if (!claim(tensors_)) {
    return;
  }
  if (status == ffi::Category::Fine) {
    tensors_.future->markCompleted(result());
  } else {
    tensors_.future->setError(exception());
  }
}

bool Work::isCompleted() {
  if (poll() == ffi::Category::Pending || (epilogue_ && !epilogue_->first.query())) {
    return false;
  }
  conclude();
  return true;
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
  return {holdings_.results.begin(), holdings_.results.end()};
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
  Tensors spent;
  std::lock_guard lock(mutex_);
  // This costs nothing on the stream that allocated a tensor, and delays its reuse on any other.
  recordUse(stream);
  isFollowed_ = true;
  if (isTorchMemory()) {
    spent = std::move(holdings_.others);
  }
}

void Work::blockCurrentStream() { wait(); }

void Work::orderBefore(c10::Stream stream) {
  if (handle_) {
    engine([&] { (*handle_)->order_before(reinterpret_cast<size_t>(stream.native_handle())); });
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

// Memory from elsewhere, by DLPack for one, is safe only while its tensor is held.
bool Work::isTorchMemory() const {
  const auto isTorchs = [](const at::Tensor& tensor) {
    return !tensor.has_storage() || tensor.storage().allocator() != nullptr;
  };
  return std::ranges::all_of(holdings_.results, isTorchs) &&
         std::ranges::all_of(holdings_.others, isTorchs);
}

void Work::recordUse(c10::Stream stream) const {
  for (const auto* tensors : {&holdings_.results, &holdings_.others}) {
    for (const auto& tensor : *tensors) {
      if (tensor.has_storage()) {
        cuda().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
      }
    }
  }
}

Work::Future Work::promise(Promise& promise, const c10::TypePtr& type) {
  {
    std::lock_guard lock(mutex_);
    if (promise.future) {
      return promise.future;
    }
    promise.future = c10::make_intrusive<c10::ivalue::Future>(type);
  }
  if (poll() == ffi::Category::Pending) {
    whenFinished(&Work::conclude);
  } else {
    conclude();
  }
  return promise.future;
}

Work::Future Work::getFutureResult() { return promise(status_, c10::AnyEnumType::get()); }

Work::Future Work::getFuture() {
  const auto type = c10::ListType::ofTensors();
  if (device_.is_cpu()) {
    return promise(tensors_, type);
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
