// The classes that Python sees. They derive from torch's, so they are bound with its pybind11.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "callers.h"
#include "direct.h"
#include "errors.h"
#include "reforming.h"
#include "segments.h"
#include "shortcuts.h"

namespace rsccl {
namespace {

using namespace pybind11::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <typename T, typename Base>
using Class = py::class_<T, Base, c10::intrusive_ptr<T>>;

void addOptions(py::module_& module) {
  const auto make = [](std::optional<std::string> algorithm, bool deterministic,
                       bool highPriorityStream, std::optional<int64_t> sharedMemoryBytes,
                       std::optional<Options::NcclConfig> ncclConfig,
                       std::optional<std::string> localTransport,
                       std::optional<std::string> networkTransport,
                       std::optional<std::string> compression) {
    TORCH_CHECK_VALUE(sharedMemoryBytes.value_or(0) >= 0, "rsccl: shared_memory_bytes is negative");
    auto options = c10::make_intrusive<Options>();
    options->algorithm = std::move(algorithm);
    options->deterministic = deterministic;
    options->highPriorityStream = highPriorityStream;
    options->sharedMemoryBytes = sharedMemoryBytes;
    options->ncclConfig = ncclConfig.value_or(Options::NcclConfig());
    options->localTransport = std::move(localTransport);
    options->networkTransport = std::move(networkTransport);
    options->compression = std::move(compression);
    engine([&] { ffi::check_options(options->forEngine()); });
    return options;
  };
  const auto copy = [](const Options& self, const py::args&) {
    return c10::make_intrusive<Options>(self);
  };
  Class<Options, c10d::Backend::Options>(module, "Options", "The pg_options of an rsccl group.")
      .def(py::init(make), py::kw_only(), "algorithm"_a = py::none(), "deterministic"_a = false,
           "high_priority_stream"_a = false, "shared_memory_bytes"_a = py::none(),
           "nccl_config"_a = py::none(), "local_transport"_a = py::none(),
           "network_transport"_a = py::none(), "compression"_a = py::none())
      .def_readonly("algorithm", &Options::algorithm)
      .def_readonly("deterministic", &Options::deterministic)
      .def_readonly("high_priority_stream", &Options::highPriorityStream)
      .def_readonly("shared_memory_bytes", &Options::sharedMemoryBytes)
      .def_readonly("nccl_config", &Options::ncclConfig)
      .def_readonly("local_transport", &Options::localTransport)
      .def_readonly("network_transport", &Options::networkTransport)
      .def_readonly("compression", &Options::compression)
      .def_readwrite("_lazy_init", &Options::lazyInit)
      .def_readwrite("_rendezvous_in_group", &Options::rendezvousInGroup)
      .def("__copy__", copy)
      .def("__deepcopy__", copy);
}

// Torch's own binding of `exception` cannot convert what it returns.
py::object exceptionOf(const Work& work) {
  try {
    if (const auto error = work.exception()) {
      std::rethrow_exception(error);
    }
  } catch (const c10::Error& error) {
    const auto type = py::module_::import("torch.distributed").attr("DistBackendError");
    return type(error.what_without_backtrace());
  }
  return py::none();
}

void addWork(py::module_& module) {
  Class<Work, c10d::Work>(module, "Work")
      .def("exception", exceptionOf)
      .def(
          "wait",
          [](Work& self, std::optional<Backend::Milliseconds> timeout) {
            return self.wait(timeout.value_or(kNoTimeout));
          },
          "timeout"_a = py::none(), WithoutGil());
}

void addBackend(py::module_& module) {
  const auto join = [](std::string name, const c10d::DistributedBackendOptions& group,
                       Options options, bool meetsNow) {
    // The float that torch passes holds milliseconds only approximately.
    options.timeout = std::chrono::round<Backend::Milliseconds>(
        std::min<std::chrono::duration<double>>(group.timeout, std::chrono::years(100)));
    ffi::Membership membership{group.group_id, static_cast<size_t>(group.group_rank), {}};
    for (int rank = 0; rank < group.group_size; ++rank) {
      const auto& global = group.global_ranks_in_group;
      membership.global_ranks.push_back(global.empty() ? rank : global.at(rank));
    }
    return meetsNow ? Backend::join(std::move(name), group.store, std::move(membership), options)
                    : Backend::unformed(std::move(name), group.store, membership, options);
  };
  const auto commPtr = [](Backend& self) {
    const int used = self.group().gpu();
    const int device = used >= 0 ? used : currentStream(at::kCUDA).device_index();
    const size_t comm = engine([&] { return self.group().connect_gpu(device); });
    self.publishComm(device);
    return comm;
  };
  const auto registerMemory = [](Backend& self, int device, size_t addr, size_t bytes,
                                 bool symmetric) {
    engine([&] { self.group().register_memory(device, addr, bytes, symmetric); });
  };
  const auto deregisterMemory = [](Backend& self, size_t addr) {
    engine([&] { self.group().deregister_memory(addr); });
  };
  const auto allocatePeerMemory = [](Backend& self, c10::DeviceIndex index, int64_t bytes) {
    const auto region = std::make_shared<rust::Box<ffi::Region>>(
        engine([&] { return self.group().allocate_peer_memory(index, bytes); }));
    const c10::Device device(at::kCUDA, index);
    return at::from_blob(
        reinterpret_cast<void*>((*region)->addr()), {bytes}, [region](void*) {},
        at::TensorOptions(at::kByte).device(device), device);
  };
  const auto hardware = [](Backend& self, int device) {
    return std::string(engine([&] { return self.group().gpu_hardware(device); }));
  };
  Class<Backend, c10d::Backend> backend(module, "Backend");
  addDirectCalls(backend);
  addReforming(backend);
  module.def("install_shortcuts", installShortcuts);
  module.def("wanting_work", wantingWork);
  module.def("segments_by_age", segmentsByAge, WithoutGil());
  backend.def_static("_join", join, WithoutGil())
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def_property("bound_device_id", &Backend::getBoundDeviceId, &Backend::setBoundDeviceId)
      .def("get_error", &Backend::getError)
      .def("_set_default_timeout", &Backend::setTimeout, "timeout"_a)
      .def("_add_ephemeral_timeout", &Backend::addEphemeralTimeout, "timeout"_a)
      .def("_set_enable_nan_check", &Backend::enableNanCheck, "enable_nan_check"_a)
      .def("_comm_ptr", commPtr, WithoutGil())
      .def("_allocate_peer_memory", allocatePeerMemory, WithoutGil())
      .def("_hardware", hardware, WithoutGil())
      .def("_register_memory", registerMemory, WithoutGil())
      .def("_deregister_memory", deregisterMemory, WithoutGil())
      .def("_describe", [](Backend& self) { return std::string(self.group().describe()); });
}

// The classes join the engine's module, so that their names are the same under every torch.
void attach(py::module_ engineModule) {
  if (engineModule.attr("INTERFACE").cast<std::string>() != RSCCL_INTERFACE) {
    throw py::import_error("it was compiled for another build of the engine");
  }
  ffi::set_interrupt(std::make_unique<CtrlC>());
  addOptions(engineModule);
  addWork(engineModule);
  addBackend(engineModule);
}

}  // namespace

c10::intrusive_ptr<Options> translate(const c10::intrusive_ptr<c10d::Backend::Options>& given) {
  py::gil_scoped_acquire gil;
  const auto ours = py::module_::import("rsccl._options").attr("translate")(given);
  return c10::make_intrusive<Options>(ours.cast<const Options&>());
}

}  // namespace rsccl

PYBIND11_MODULE(binding, module) { module.def("attach", rsccl::attach); }
