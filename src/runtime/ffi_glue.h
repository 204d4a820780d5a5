// Between XLA's FFI types and the runtime's.
#pragma once

#include <exception>
#include <string>
#include <vector>

#include "runtime/launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jc::runtime {

namespace ffi = xla::ffi;

// Runs `body`. No exception may cross into XLA, where it would abort the process.
template <class Body>
ffi::Error guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return {ffi::ErrorCode::kFailedPrecondition, std::string("jax_cutlass: ") + error.what()};
  }
}

inline std::vector<Buffer> call_buffers(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  const auto add = [&](const ffi::AnyBuffer& buffer) {
    buffers.push_back({buffer.untyped_data(), buffer.size_bytes()});
  };
  for (std::size_t i = 0; i < operands.size(); ++i) add(operands.get<ffi::AnyBuffer>(i).value());
  for (std::size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value());
  return buffers;
}

// Runs once, when XLA compiles or loads a program.
inline ffi::Error instantiate(std::string_view record) {
  return guarded([&] { verify_record(record); });
}

}  // namespace jc::runtime
