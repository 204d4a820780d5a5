// Runs launch records on a stream.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "runtime/driver.h"
#include "runtime/launch_record.h"

namespace jc::runtime {

struct Buffer {
  void* data;
  std::size_t bytes;
};

// Loads each kernel once for each device and keeps it. Safe to share between threads. It neither
// allocates buffers nor synchronises, so its launches can be captured in a CUDA graph.
class Launcher {
 public:
  explicit Launcher(const Driver& driver) : driver_(driver) {}

  // `buffers` are the call's operands, then its results. Throws Error.
  void run(std::string_view record, const std::vector<Buffer>& buffers, Handle stream);

 private:
  struct Kernel {
    Handle module;
    Handle function;  // Null until it is found.
    std::uint32_t shared_limit;
  };

  Status encode(const TensorMapRecipe& recipe, void* data, void* map) const;
  Handle prepare(std::string_view record, const Launch& launch, Handle context);
  void load(const Launch& launch, Kernel& kernel) const;
  void check(Status status, const char* action, const Launch& launch) const;

  Driver driver_;
  std::mutex mutex_;
  std::map<std::pair<Handle, std::string>, Kernel> kernels_;  // By context and digest.
};

}  // namespace jc::runtime
