#include "shortcuts.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <functional>
#include <optional>
#include <span>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>

#include "backend.h"
#include "fronting.h"

namespace rsccl {
namespace {

using Arguments = std::span<PyObject* const>;
// Gives a null object if the arguments do not have the usual form.
using Shortcut = py::object (*)(Arguments);

template <Shortcut shortcut>
PyObject* tryShortcut(PyObject* original, PyObject* const* arguments, Py_ssize_t count,
                      PyObject* keywords) {
  try {
    if (auto result = keywords ? py::object() : shortcut(Arguments(arguments, count))) {
      return result.release().ptr();
    }
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (abi::__forced_unwind&) {
    throw;  // Python is ending a daemon thread.
  } catch (...) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
  return PyObject_Vectorcall(original, arguments, count, keywords);
}

// Null unless `object` is of the very class that binds `T`. Subclasses may override anything.
template <typename T>
T* exactly(PyObject* object) {
  static PyObject* const type = py::type::of<T>().ptr();
  if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != type) {
    return nullptr;
  }
  return reinterpret_cast<py::detail::instance*>(object)->get_value_and_holder().value_ptr<T>();
}

// The members of ReduceOp that need no factor. Their class holds them.
std::vector<std::pair<PyObject*, c10d::ReduceOp::RedOpType>> plainReductions;

template <typename Options>
py::object setReduction(Arguments given) {
  if (auto* options = given.size() == 2 ? exactly<Options>(given[0]) : nullptr) {
    for (const auto& [member, reduction] : plainReductions) {
      if (member == given[1]) {
        options->reduceOp = reduction;
        return py::none();
      }
    }
  }
  return {};
}

template <typename Options>
py::object setAsync(Arguments given) {
  auto* options =
      given.size() == 2 && PyBool_Check(given[1]) ? exactly<Options>(given[0]) : nullptr;
  if (options == nullptr) {
    return {};
  }
  options->asyncOp = given[1] == Py_True;
  return py::none();
}

template <typename Options>
py::object clearConfig(Arguments given) {
  auto* options = given.size() == 2 && given[1] == Py_None ? exactly<Options>(given[0]) : nullptr;
  if (options == nullptr) {
    return {};
  }
  options->config.reset();
  return py::none();
}

const at::Tensor* plainTensor(PyObject* object) {
  const auto* tensor = THPVariable_CheckExact(object) ? &THPVariable_Unpack(object) : nullptr;
  return tensor && (tensor->is_cuda() || tensor->is_cpu()) && !tensor->requires_grad() ? tensor
                                                                                       : nullptr;
}

// The group, if rsccl serves it for `tensor` and no mode of torch's is watching the dispatcher.
c10d::ProcessGroup* plainGroup(PyObject* object, const at::Tensor& tensor) {
  auto* group = exactly<c10d::ProcessGroup>(object);
  if (group == nullptr || !group->hasBackends() ||
      !c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_)) {
    return nullptr;
  }
  const auto backend = group->getBackend(tensor.device().type());
  const c10d::Backend& served = *backend;
  return typeid(served) == typeid(Backend) ? group : nullptr;
}

template <typename Call>
py::object dispatch(const Call& call) {
  Backend::WorkPtr work;
  {
    py::gil_scoped_release withoutGil;
    // For tensors that need no gradient, autograd's fallback only boxes the call and passes it on.
    at::AutoDispatchBelowAutograd belowAutograd;
    work = call();
  }
  return work ? py::cast(std::move(work)) : py::none();
}

const at::Tensor* onlyTensor(PyObject* list) {
  const bool hasOne = PyList_CheckExact(list) && PyList_GET_SIZE(list) == 1;
  return hasOne ? plainTensor(PyList_GET_ITEM(list, 0)) : nullptr;
}

std::optional<int> plainInt(PyObject* object) {
  int overflows = !PyLong_CheckExact(object);
  const long value = overflows ? 0 : PyLong_AsLongAndOverflow(object, &overflows);
  return overflows || !std::in_range<int>(value) ? std::nullopt : std::optional<int>(value);
}

// group.method([tensor], peer, tag)
template <auto method>
py::object transfer(Arguments given) {
  if (given.size() != 4) {
    return {};
  }
  const auto* tensor = onlyTensor(given[1]);
  const auto peer = plainInt(given[2]), tag = plainInt(given[3]);
  auto* group = tensor && peer && tag ? plainGroup(given[0], *tensor) : nullptr;
  if (group == nullptr) {
    return {};
  }
  Backend::List tensors{*tensor};
  return dispatch([&] { return (group->*method)(tensors, *peer, *tag); });
}

// group.method([tensor], options)
template <typename Options, auto method>
py::object callInPlace(Arguments given) {
  if (given.size() != 3) {
    return {};
  }
  const auto* tensor = onlyTensor(given[1]);
  const auto* options = exactly<Options>(given[2]);
  auto* group = tensor && options ? plainGroup(given[0], *tensor) : nullptr;
  if (group == nullptr) {
    return {};
  }
  Backend::List tensors{*tensor};
  return dispatch([&] { return (group->*method)(tensors, *options); });
}

// group.method(output, input, options)
template <typename Options, auto method>
py::object callOutOfPlace(Arguments given) {
  if (given.size() != 4) {
    return {};
  }
  const auto *to = plainTensor(given[1]), *from = plainTensor(given[2]);
  const auto* options = exactly<Options>(given[3]);
  const bool isUsual = to && from && options && to->device() == from->device();
  auto* group = isUsual ? plainGroup(given[0], *to) : nullptr;
  if (group == nullptr) {
    return {};
  }
  at::Tensor output = *to, input = *from;
  return dispatch([&] { return std::invoke(method, group, output, input, *options); });
}

Backend::WorkPtr allToAllEvenly(c10d::ProcessGroup* group, at::Tensor& output, at::Tensor& input,
                                const c10d::AllToAllOptions& options) {
  std::vector<int64_t> noSplits;
  return group->alltoall_base(output, input, noSplits, noSplits, options);
}

// group.method(output, input, [], [], options)
py::object callWithoutSplits(Arguments given) {
  const auto isEmpty = [](PyObject* it) { return PyList_CheckExact(it) && !PyList_GET_SIZE(it); };
  if (given.size() != 6 || !isEmpty(given[3]) || !isEmpty(given[4])) {
    return {};
  }
  PyObject* const rest[] = {given[0], given[1], given[2], given[5]};
  return callOutOfPlace<c10d::AllToAllOptions, allToAllEvenly>(rest);
}

py::object waitWithoutLimit(Arguments given) {
  auto* work = given.size() == 1 ? exactly<Work>(given[0]) : nullptr;
  if (work == nullptr) {
    return {};
  }
  const bool isOver = [&] {
    py::gil_scoped_release withoutGil;
    return work->wait();
  }();
  return py::bool_(isOver);
}

template <Shortcut shortcut>
void shortenMethod(const py::type& type, const char* name) {
  if (py::hasattr(type, name)) {
    type.attr(name) = inFrontOf(type.attr(name), tryShortcut<shortcut>);
  }
}

template <Shortcut shortcut>
void shortenSetter(const py::type& type, const char* name) {
  const py::object field = py::getattr(type, name, py::none());
  if (Py_IS_TYPE(field.ptr(), &PyProperty_Type)) {
    const auto setter = inFrontOf(field.attr("fset"), tryShortcut<shortcut>);
    type.attr(name) = field.attr("setter")(py::detail::get_function(setter));
  }
}

template <typename Options>
void shortenSetters() {
  const auto type = py::type::of<Options>();
  shortenSetter<setAsync<Options>>(type, "asyncOp");
  if constexpr (requires(Options options) { options.reduceOp; }) {
    shortenSetter<setReduction<Options>>(type, "reduceOp");
  }
  if constexpr (requires(Options options) { options.config.reset(); }) {
    shortenSetter<clearConfig<Options>>(type, "config");
  }
}

template <typename... Options>
void shortenAllSetters() {
  (shortenSetters<Options>(), ...);
}

}  // namespace

void installShortcuts() {
  using namespace c10d;
  const py::dict members = py::type::of<ReduceOp>().attr("RedOpType").attr("__members__");
  for (const auto& [name, member] : members) {
    if (const auto reduction = member.cast<ReduceOp::RedOpType>();
        reduction < ReduceOp::PREMUL_SUM) {
      plainReductions.emplace_back(member.ptr(), reduction);
    }
  }
  shortenAllSetters<AllreduceOptions, AllreduceCoalescedOptions, ReduceOptions, BroadcastOptions,
                    AllgatherOptions, GatherOptions, ScatterOptions, ReduceScatterOptions,
                    AllToAllOptions, BarrierOptions>();

  const auto group = py::type::of<ProcessGroup>();
  shortenMethod<callInPlace<AllreduceOptions, &ProcessGroup::allreduce>>(group, "allreduce");
  shortenMethod<callInPlace<BroadcastOptions, &ProcessGroup::broadcast>>(group, "broadcast");
  shortenMethod<callInPlace<ReduceOptions, &ProcessGroup::reduce>>(group, "reduce");
  // Newer versions of torch have both names, and the older calls the newer.
  for (const char* name : {"_allgather_base", "all_gather_single"}) {
    shortenMethod<callOutOfPlace<AllgatherOptions, &ProcessGroup::_allgather_base>>(group, name);
  }
  for (const char* name : {"_reduce_scatter_base", "reduce_scatter_single"}) {
    shortenMethod<callOutOfPlace<ReduceScatterOptions, &ProcessGroup::_reduce_scatter_base>>(group,
                                                                                             name);
  }
  for (const char* name : {"alltoall_base", "all_to_all_single"}) {
    shortenMethod<callWithoutSplits>(group, name);
  }
  shortenMethod<transfer<&ProcessGroup::send>>(group, "send");
  shortenMethod<transfer<&ProcessGroup::recv>>(group, "recv");
  shortenMethod<waitWithoutLimit>(py::type::of<rsccl::Work>(), "wait");
}

}  // namespace rsccl
