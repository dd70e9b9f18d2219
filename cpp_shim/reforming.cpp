// A backend whose members change, and one that sleeps.
#include "reforming.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "errors.h"
#include "store.h"

namespace rsccl {

c10::intrusive_ptr<Backend> Backend::unformed(std::string name,
                                              c10::intrusive_ptr<c10d::Store> store,
                                              const ffi::Membership& membership,
                                              const rsccl::Options& options) {
  auto group = engine([&] {
    return ffi::unformed(std::make_unique<Store>(std::move(store)), membership,
                         options.timeout.count(), options.forEngine());
  });
  auto backend = c10::make_intrusive<Backend>(std::move(name), std::move(group), options);
  backend->setPlace(membership.rank, membership.global_ranks.size());
  backend->isUnformed_ = true;
  return backend;
}

void Backend::setPlace(size_t rank, size_t size) {
  overwrite(rank_, rank);
  overwrite(size_, size);
}

void Backend::reform(const ffi::Reform& reform, const std::function<void()>& keepWaiting) {
  std::exception_ptr stopped;
  const ffi::Callback ask([&] {
    try {
      keepWaiting();
    } catch (...) {
      stopped = std::current_exception();
      throw std::runtime_error("the attempt was given up");
    }
  });
  try {
    group_->reform(reform, ask);
  } catch (const rust::Error& error) {
    stopped ? std::rethrow_exception(stopped) : raise(error);
  }
  const auto membership = group_->membership();
  setPlace(membership.rank, membership.global_ranks.size());
  options_->global_ranks_in_group.assign(membership.global_ranks.begin(),
                                         membership.global_ranks.end());
  // What follows counts or remembers things on which all members must agree.
  isUnformed_ = hasOfferedToConnect_ = false;
  published_ = windowsMade_ = 0;
  ++epoch_;
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
  return std::string(engine([&] { return group_->handle(); }));
}

// Python keeps lists of a group's ranks, so the way leads through it.
Backend::WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& opts) {
  {
    py::gil_scoped_acquire gil;
    py::module_::import("rsccl._reforming")
        .attr("reform")(c10::intrusive_ptr<Backend>::reclaim_copy(this), opts.uuid, opts.handles,
                        opts.timeout);
  }
  return c10::make_intrusive<Work>(nullptr, c10d::OpType::UNKNOWN, at::kCPU, StashedTensors());
}
#endif

void Backend::suspend() {
  engine([&] { group_->suspend(); });
}

void Backend::resume() {
  engine([&] { group_->resume(); });
}

std::unordered_map<std::string, uint64_t> Backend::getMemoryStats() {
  std::unordered_map<std::string, uint64_t> statistics;
  for (const auto& [name, value] : engine([&] { return group_->memory_statistics(); })) {
    statistics.emplace(name, value);
  }
  return statistics;
}

namespace {

// Before torch 2.16, a group has a rank and a size of its own, beside its backend's.
struct GroupFields : c10d::ProcessGroup {
  static void follow(const Backend& backend, c10d::ProcessGroup& group) {
    overwrite(group.*&GroupFields::rank_, backend.getRank());
    overwrite(group.*&GroupFields::size_, backend.getSize());
  }
};

void reformFromPython(Backend& self, int64_t id, const std::vector<std::string>& handles,
                      bool isOrdered, bool isWorld, std::optional<Backend::Milliseconds> timeout,
                      const py::object& keepWaiting) {
  ffi::Reform reform{
      id, {}, isOrdered, isWorld, timeout ? std::max<int64_t>(timeout->count(), 1) : 0};
  for (const auto& handle : handles) {
    reform.handles.push_back(handle);
  }
  const bool asks = !keepWaiting.is_none();
  py::gil_scoped_release withoutGil;
  self.reform(reform, [&] {
    if (asks) {
      py::gil_scoped_acquire gil;
      keepWaiting();
    }
  });
}

}  // namespace

void addReforming(py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>& backend) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  const auto handle = [](Backend& self) {
    return std::string(engine([&] { return self.group().handle(); }));
  };
  backend.def("_handle", handle, WithoutGil())
      .def("_reform", reformFromPython)
      .def("_lend_place", GroupFields::follow)
      .def("_check", [](Backend& self) { engine([&] { self.group().check(); }); })
      .def("suspend", &Backend::suspend, WithoutGil())
      .def("resume", &Backend::resume, WithoutGil())
      .def("memory_stats", &Backend::getMemoryStats, WithoutGil())
      .def("_start_time_estimate", &Backend::startTimeEstimate)
      .def("_end_time_estimate", &Backend::endTimeEstimate);
}

}  // namespace rsccl
