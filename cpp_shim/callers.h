// Who gets a Work from a blocking call on the CPU.
//
// Torch's functions would only wait for it and drop it, and making one is much of a small call's
// time. Code that calls a group's methods itself, such as a wrapper group, expects one as on gloo.
#pragma once

#include <pybind11/pybind11.h>

namespace rsccl {

bool callerWantsWork();

// `method`, except that it wants work unless it is called from `torch.distributed`'s functions.
pybind11::object wantingWork(const pybind11::object& method);

}  // namespace rsccl
