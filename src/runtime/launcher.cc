#include "runtime/launcher.h"

#include <cstring>

namespace jc::runtime {
namespace {

constexpr Status kNoBinaryForGpu = 209;
constexpr Status kInvalidImage = 200;
constexpr Status kOutOfMemory = 2;

const char* remedy(Status status) {
  switch (status) {
    case kNoBinaryForGpu:
    case kInvalidImage:
      return "the kernel was compiled for another card or a newer driver: unset JAX_CUTLASS_ARCH "
             "or set it to this card's architecture, install the extra (cuda12 or cuda13) that "
             "matches the driver, and trace or export the program again";
    case kOutOfMemory:
      return "the driver needs device memory for the kernel's code: lower "
             "XLA_PYTHON_CLIENT_MEM_FRACTION";
    default:
      return "check the GPU with nvidia-smi, or pass implementation=\"xla\" to avoid this kernel";
  }
}

template <class Undo>
class OnExit {
 public:
  explicit OnExit(Undo undo) : undo_(std::move(undo)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { undo_(); }

 private:
  Undo undo_;
};

void check_buffers(const LaunchRecord& record, const std::vector<Buffer>& buffers) {
  bool fit = record.buffer_bytes.size() == buffers.size();
  for (std::size_t i = 0; fit && i < buffers.size(); ++i) {
    fit = record.buffer_bytes[i] == buffers[i].bytes;
  }
  if (!fit) {
    throw Error(
        "the launch record was planned for other buffers than the call has; trace or export the "
        "program again at these shapes");
  }
}

}  // namespace

void Launcher::run(std::string_view record, const std::vector<Buffer>& buffers, Handle stream) {
  const LaunchRecord parsed = parse_record(record);
  check_buffers(parsed, buffers);
  for (const Launch& launch : parsed.launches) {
    Handle context = nullptr;
    check(driver_.get_stream_context(stream, &context), "find the device for", launch);
    check(driver_.push_context(context), "select the device for", launch);
    const OnExit restore([&] { driver_.pop_context(&context); });
    Handle function = prepare(record, launch, context);

    alignas(64) std::array<char, kMaxParamBytes> params{};
    launch.params.copy(params.data(), launch.params.size());
    for (const Slot& slot : launch.slots) {
      const auto address = reinterpret_cast<std::uintptr_t>(buffers[slot.buffer].data);
      std::memcpy(&params[slot.offset], &address, sizeof(address));
    }
    for (const TensorMapRecipe& recipe : launch.tensor_maps) {
      check(encode(recipe, buffers[recipe.slot.buffer].data, &params[recipe.slot.offset]),
            "map an operand of", launch);
    }
    void* argument = params.data();
    check(driver_.launch_kernel(function, launch.grid[0], launch.grid[1], launch.grid[2],
                                launch.threads, 1, 1, launch.shared_bytes, stream, &argument,
                                nullptr),
          "launch", launch);
  }
}

// Buffers move between calls, so this runs for each.
Status Launcher::encode(const TensorMapRecipe& recipe, void* data, void* map) const {
  // TMA cannot start here. The kernel sees that too, and does without it.
  if (reinterpret_cast<std::uintptr_t>(data) % 16 != 0) return 0;
  const std::array<std::uint32_t, TensorMapRecipe::kRank> steps{1, 1, 1, 1, 1};
  return driver_.encode_tensor_map(map, recipe.element_type, TensorMapRecipe::kRank, data,
                                   recipe.extents.data(), recipe.strides.data(), recipe.box.data(),
                                   steps.data(), 0, recipe.swizzle, kL2Promotion128, 0);
}

Handle Launcher::prepare(std::string_view record, const Launch& launch, Handle context) {
  const std::scoped_lock lock(mutex_);
  Kernel& kernel = kernels_[{context, std::string(launch.digest)}];
  if (kernel.function == nullptr) {
    verify_record(record);
    load(launch, kernel);
  }
  if (launch.shared_bytes > kernel.shared_limit) {
    check(driver_.set_function_attribute(kernel.function, kMaxDynamicSharedBytesAttribute,
                                         static_cast<int>(launch.shared_bytes)),
          "reserve shared memory for", launch);
    kernel.shared_limit = launch.shared_bytes;
  }
  return kernel.function;
}

void Launcher::load(const Launch& launch, Kernel& kernel) const {
  // The first launch may come while XLA captures a graph, when only relaxed mode allows loading.
  int mode = kRelaxedCaptureMode;
  check(driver_.exchange_capture_mode(&mode), "load", launch);
  const OnExit restore([&] { driver_.exchange_capture_mode(&mode); });

  // Either step may run out of memory. The next call goes on from there, so no module is lost.
  if (kernel.module == nullptr) {
    Handle module = nullptr;
    check(driver_.load_module(&module, decompress_cubin(launch).c_str()), "load", launch);
    kernel.module = module;
  }
  Handle function = nullptr;
  const std::string name(launch.name);
  check(driver_.get_function(&function, kernel.module, name.c_str()), "load", launch);
  kernel.function = function;
}

void Launcher::check(Status status, const char* action, const Launch& launch) const {
  if (status == 0) return;
  const char* text = nullptr;
  driver_.get_error_string(status, &text);
  throw Error(std::string("the CUDA driver could not ") + action + " " + std::string(launch.name) +
              " (" + std::string(launch.arch) + "): " + (text != nullptr ? text : "unknown error") +
              " (error " + std::to_string(status) + "); " + remedy(status));
}

}  // namespace jc::runtime
