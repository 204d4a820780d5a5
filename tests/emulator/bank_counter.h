// Counts shared memory's bank conflicts, for each file of kernel source.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include "emulator/fault.h"

namespace jc::emulator {

struct BankUse {
  long long requests = 0;
  long long conflicts = 0;  // Cycles beyond one for each request.
};

// The lanes of a warp that come to one site for the n-th time make one instruction. That is served
// in requests of 128 bytes: all 32 lanes at 4 bytes each, or 8 lanes at 16.
class BankCounter {
 public:
  void note(int thread, std::size_t first_word, std::size_t bytes, Site site) {
    const int visit = visits_[{site.file, site.line, thread}]++;
    const auto lanes = static_cast<int>(kBanks * sizeof(float) / bytes);
    std::set<std::size_t>& words = requests_[{site.file, site.line, visit, thread / lanes}];
    for (std::size_t i = 0; i < bytes / sizeof(float); ++i) words.insert(first_word + i);
  }

  // Call it whenever all threads have come to the same place.
  void add_to(std::map<std::string, BankUse>& uses) {
    for (const auto& [request, words] : requests_) {
      std::array<int, kBanks> depths{};
      for (const std::size_t word : words) ++depths[word % kBanks];
      BankUse& use = uses[file_name({std::get<0>(request), 0})];
      use.requests += 1;
      use.conflicts += *std::max_element(depths.begin(), depths.end()) - 1;
    }
    visits_.clear();
    requests_.clear();
  }

 private:
  static constexpr std::size_t kBanks = 32;

  std::map<std::tuple<const char*, int, int>, int> visits_;
  std::map<std::tuple<const char*, int, int, int>, std::set<std::size_t>> requests_;
};

}  // namespace jc::emulator
