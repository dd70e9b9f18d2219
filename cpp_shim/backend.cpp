// A backend's life: how it is made, configured and ended.
#include "backend.h"

#include <pybind11/pybind11.h>

#include "errors.h"
#include "store.h"

namespace rsccl {

Backend::Backend(std::string name, rust::Box<ffi::Group> group, const rsccl::Options& options)
    : c10d::Backend(static_cast<int>(group->membership().rank),
                    static_cast<int>(group->membership().global_ranks.size())),
      name_(std::move(name)),
      group_(std::move(group)),
      options_(c10::make_intrusive<rsccl::Options>(options)) {
  const auto membership = group_->membership();
  options_->group_name = std::string(membership.name);
  options_->global_ranks_in_group.assign(membership.global_ranks.begin(),
                                         membership.global_ranks.end());
  setRendezvousInGroup(*this, options.rendezvousInGroup);
  if (name_ != "gloo") {
    enableNanCheck(c10d::getCvarBool({"TORCH_NCCL_NAN_CHECK"}, false));
    if (c10d::getCvarBool({"TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING"}, false)) {
      enableCollectivesTiming();
    }
  }
}

// Closing waits for pending work, and for callbacks that may need the GIL.
Backend::~Backend() {
  if (!Py_IsInitialized() || !PyGILState_Check()) {
    return;
  }
  try {
    pybind11::gil_scoped_release withoutGil;
    shutdown();
  } catch (const pybind11::error_already_set&) {
    PyErr_SetInterrupt();  // A destructor cannot raise what Ctrl-C did, so the signal comes again.
  } catch (const c10::Error& error) {
    TORCH_WARN(error.what_without_backtrace());
  }
}

c10::intrusive_ptr<Backend> Backend::join(std::string name, c10::intrusive_ptr<c10d::Store> store,
                                          ffi::Membership membership,
                                          const rsccl::Options& options) {
  auto group = engine([&] {
    return ffi::join(std::make_unique<Store>(std::move(store)), std::move(membership),
                     options.timeout.count(), options.forEngine());
  });
  return c10::make_intrusive<Backend>(std::move(name), std::move(group), options);
}

Backend::Ptr Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                            const std::vector<int>& ranks, const OptionsPtr& given) {
  // Older versions of torch ask once for each device type, and one child serves both.
  auto child = c10::static_intrusive_pointer_cast<Backend>(std::move(lastChild_));
  if (child && child->options_->group_name == given->group_name && child->group_->is_usable()) {
    return child;
  }
  const std::vector<int64_t> members(ranks.begin(), ranks.end());
  auto membership =
      engine([&] { return group_->subset(given->group_name, {members.data(), members.size()}); });
  const auto device = getBoundDeviceId();
  const bool splitsGpu = device && device->is_cuda();
  if (membership.global_ranks.empty()) {
    // Both of those calls bring the same store.
    if (splitsGpu && std::exchange(lastPassedSplit_, store) != store) {
      engine([&] { group_->pass_gpu_split(device->index()); });
    }
    return nullptr;
  }
  const auto options = translate(given);
  options->timeout = given->timeout;
  child = join(name_, store, std::move(membership), *options);
  if (splitsGpu) {
    engine([&] { group_->split_gpu(*child->group_, device->index()); });
    child->connect(*device);
  }
  lastChild_ = child;
  return child;
}

// The only flag asks to abort what this group has pending.
Backend::Ptr Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                             const OptionsPtr& given) {
  const auto options = translate(given ? given : getBackendOptions());
  options->timeout = options_->timeout;
  auto group = engine([&] {
    return group_->shrink({excluded.data(), excluded.size()}, options->timeout.count(),
                          options->forEngine());
  });
  if (flags != 0) {
    abort();
  }
  return c10::make_intrusive<Backend>(name_, std::move(group), *options);
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (device.is_cuda() && !options_->lazyInit && !isUnformed_) {
    connect(device);
  }
}

void Backend::connect(at::Device device) {
  const auto index = currentStream(device).device_index();
  engine([&] { group_->prepare_gpu(index); });
  publishComm(index);
}

void Backend::setTimeout(Milliseconds timeout) {
  options_->timeout = timeout;
  group_->set_timeout(timeout.count());
}

void Backend::addEphemeralTimeout(const Milliseconds& timeout) {
  group_->extend_timeout(timeout.count());
}

void Backend::enableCollectivesTiming() {
  group_->enable_timing();
  isTimed_ = true;
}

void Backend::registerAbortHook(int64_t id, std::function<void()> hook) {
  group_->add_abort_hook(id, std::make_unique<ffi::Callback>(std::move(hook)));
}

c10d::ErrorType Backend::getError() {
  switch (group_->status()) {
    case ffi::Category::Fine:
      return c10d::ErrorType::SUCCESS;
    case ffi::Category::Timeout:
      return c10d::ErrorType::TIMEOUT;
    case ffi::Category::Remote:
      return c10d::ErrorType::REMOTE_ERROR;
    default:
      return c10d::ErrorType::COMM_ERROR;
  }
}

void Backend::abort() {
  engine([&] { group_->abort(); });
}

void Backend::shutdown() {
  engine([&] { group_->close(); });
  raiseInterrupt();
}

}  // namespace rsccl
