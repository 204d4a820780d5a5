// The XLA FFI handler, and the Python module that hands it out.
#include <nanobind/nanobind.h>

#include "runtime/ffi_glue.h"

namespace jc::runtime {
namespace {

ffi::Error execute(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view record) {
  return guarded([&] {
    // Never destroyed: XLA's threads may still launch while the process exits.
    static auto* const launcher = new Launcher(system_driver());
    launcher->run(record, call_buffers(operands, results), stream);
  });
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, instantiate,
                       ffi::Ffi::BindInstantiate().Attr<std::string_view>("record"),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kExecute, execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<Handle>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("record"),
                       {ffi::Traits::kCmdBufferCompatible});

int driver_version() {
  int version = 0;
  system_driver().get_version(&version);
  return version;
}

}  // namespace
}  // namespace jc::runtime

NB_MODULE(_native, module) {
  namespace nb = nanobind;
  using namespace jc::runtime;
  module.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("driver_version", &driver_version);
  module.def("handlers", [] {
    nb::dict handlers;
    handlers["instantiate"] = nb::capsule(reinterpret_cast<void*>(kInstantiate));
    handlers["execute"] = nb::capsule(reinterpret_cast<void*>(kExecute));
    return handlers;
  });
}
