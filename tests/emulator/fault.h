// How the emulator stops a kernel that has done something wrong.
#pragma once

#include <stdexcept>
#include <string>

#include "emulator/machine.h"

namespace jc::emulator {

inline std::string file_name(Site site) {
  const std::string path = site.file;
  return path.substr(path.rfind('/') + 1);
}

[[noreturn]] inline void fault(const std::string& what, Site site) {
  throw std::runtime_error(what + " at " + file_name(site) + ":" + std::to_string(site.line));
}

}  // namespace jc::emulator
