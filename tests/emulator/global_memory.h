// A call's buffers, moved to where every access to them can be checked.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "emulator/fault.h"
#include "runtime/launcher.h"

namespace jc::emulator {

class GlobalMemory {
 public:
  // Each buffer starts `misalignment` bytes past an aligned address. Results start out as NaN,
  // unless they overwrite an operand.
  GlobalMemory(const std::vector<runtime::Buffer>& buffers, std::size_t operands,
               std::size_t misalignment) {
    for (const runtime::Buffer& buffer : buffers) {
      const bool result = regions_.size() >= operands;
      Region& region = regions_.emplace_back();
      region.origin = buffer;
      region.storage.assign(kGuardBytes + misalignment + buffer.bytes + kGuardBytes, '\xff');
      region.data = region.storage.data() + kGuardBytes + misalignment;
      region.written.resize(result ? buffer.bytes : 0);
      const auto is_same = [&](const runtime::Buffer& other) { return other.data == buffer.data; };
      const auto last_operand = buffers.begin() + static_cast<std::ptrdiff_t>(operands);
      if (std::any_of(buffers.begin(), last_operand, is_same))
        std::memcpy(region.data, buffer.data, buffer.bytes);
    }
  }

  [[nodiscard]] std::vector<runtime::Buffer> buffers() const {
    std::vector<runtime::Buffer> moved;
    moved.reserve(regions_.size());
    for (const Region& region : regions_) moved.push_back({region.data, region.origin.bytes});
    return moved;
  }

  void copy_results_back() const {
    for (const Region& region : regions_) {
      std::memcpy(region.origin.data, region.data, region.written.size());
    }
  }

  void check_load(const void* address, std::size_t bytes, Site site) { find(address, bytes, site); }

  void check_store(const void* address, std::size_t bytes, Site site) {
    Region& region = find(address, bytes, site);
    if (region.written.empty()) fault("store to an operand", site);
    const std::size_t first = static_cast<const char*>(address) - region.data;
    for (std::size_t i = first; i < first + bytes; ++i) {
      if (region.written[i]) fault("second store to one element of global memory", site);
      region.written[i] = true;
    }
    // An operand that shares the result's buffer loses those elements.
    for (Region& other : regions_) {
      if (other.written.empty() && other.origin.data == region.origin.data &&
          first + bytes <= other.origin.bytes) {
        std::memset(other.data + first, '\xff', bytes);
      }
    }
  }

 private:
  // Keeps an overrun from landing in the next buffer.
  static constexpr std::size_t kGuardBytes = 4096;

  struct Region {
    runtime::Buffer origin;
    std::vector<char> storage;
    char* data;
    std::vector<bool> written;  // Empty for an operand.
  };

  Region& find(const void* address, std::size_t bytes, Site site) {
    const auto first = reinterpret_cast<std::uintptr_t>(address);
    if (first % bytes != 0) fault("misaligned access to global memory", site);
    for (Region& region : regions_) {
      const auto start = reinterpret_cast<std::uintptr_t>(region.data);
      if (first >= start && first + bytes <= start + region.origin.bytes) return region;
    }
    fault("access to global memory out of bounds", site);
  }

  std::vector<Region> regions_;
};

}  // namespace jc::emulator
