// The CPU's FFI handler: the product's own launcher, on the fake driver.
#include "emulator/fake_driver.h"
#include "runtime/ffi_glue.h"

namespace jc::emulator {
namespace {

namespace ffi = xla::ffi;

ffi::Error execute(ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view record) {
  return runtime::guarded([&] {
    static runtime::Launcher launcher(fake_driver());
    static std::array<char, 256> streams{};
    GlobalMemory memory(runtime::call_buffers(operands, results), operands.size(),
                        instruments().misalignment);
    set_global_memory(&memory);
    runtime::Handle stream = &streams.at(instruments().device);
    launcher.load(record, stream);  // XLA has no initialize stage on the CPU.
    launcher.run(record, memory.buffers(), stream);
    memory.copy_results_back();
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jc_instantiate, runtime::instantiate,
                              ffi::Ffi::BindInstantiate().Attr<std::string_view>("record"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jc_execute, execute,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("record"));

extern "C" Instruments* jc_instruments() { return &instruments(); }

// Returns what was counted for one file since the last call.
extern "C" void jc_take_bank_use(const char* file, BankUse* use) {
  *use = bank_uses()[file];
  bank_uses().erase(file);
}

extern "C" void jc_forget_bank_use() { bank_uses().clear(); }

}  // namespace jc::emulator
