// Torch's snapshot has each segment's age, but its Python form leaves that out, and its C++ form is
// declared in a header that needs CUDA's.
#include "segments.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <typeinfo>

#include "hidden_symbols.h"

namespace rsccl {
namespace {

using Segment = c10::CachingDeviceAllocator::SegmentInfo;

// The start of torch's SnapshotInfo, and room for the rest. Torch's own destructor ends it.
struct Snapshot {
  Snapshot(const Snapshot&) = delete;
  ~Snapshot() {}

  union {
    std::vector<Segment> segments;
    std::byte room[4096];
  };
};

}  // namespace

std::optional<std::vector<size_t>> segmentsByAge(c10::MempoolId_t pool) {
  static constexpr std::string_view names[] = {
      "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator8snapshotESt4pairIyyEb",
      "_ZN3c104cuda20CUDACachingAllocator12SnapshotInfoD1Ev"};
  static const auto found =
      findHiddenFunctions("libc10_cuda.so", "_ZN3c104cuda12device_countEv", names);
  if (found.empty()) {
    return std::nullopt;
  }
  auto* allocator = c10::GetAllocator(c10::kCUDA);
  if (!std::string_view(typeid(*allocator).name()).ends_with("NativeCachingAllocatorE")) {
    return std::nullopt;
  }
  const auto take = reinterpret_cast<Snapshot (*)(void*, c10::MempoolId_t, bool traces)>(found[0]);
  Snapshot snapshot = take(dynamic_cast<void*>(allocator), pool, false);
  auto segments = std::move(snapshot.segments);
  reinterpret_cast<void (*)(Snapshot*)>(found[1])(&snapshot);

  std::ranges::sort(segments, {}, &Segment::registration_counter);
  std::vector<size_t> addresses;
  for (const auto& segment : segments) {
    addresses.push_back(segment.address);
  }
  return addresses;
}

}  // namespace rsccl
