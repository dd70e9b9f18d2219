// Shortcuts past pybind11 for what `torch.distributed` does on every call: filling in the options,
// calling the group, and waiting. Converting their arguments is half of a small call's host time.
//
// A shortcut takes only the usual form of its arguments, and does what torch's binding would do
// with them. Any other form goes to that binding, with its conversions and its errors.
#pragma once

namespace rsccl {

// Call it once.
void installShortcuts();

}  // namespace rsccl
