// Finds functions that a loaded library does not export, in its file's symbol table.
#pragma once

#include <span>
#include <string_view>
#include <vector>

namespace rsccl {

// The addresses of the functions with these mangled `names`, in the library that exports `anchor`.
// Empty unless all are there: the library may be stripped, or its file may have been replaced.
std::vector<void*> findHiddenFunctions(const void* anchor, std::span<const std::string_view> names);

// The same in the loaded `library`, which exports a function with the mangled name `anchor`.
std::vector<void*> findHiddenFunctions(const char* library, const char* anchor,
                                       std::span<const std::string_view> names);

}  // namespace rsccl
