// The dequantizer converts quantised codes to 16-bit values, two at a time.
#pragma once

#include "jax_cutlass/arch/numeric.h"
#include "jax_cutlass/arch/pairs.h"
#include "jax_cutlass/arch/warp_collectives.h"

namespace jc {

template <class Code>
inline constexpr bool kIsNibble =
    kIsSame<Code, Int4> || kIsSame<Code, Float4> || kIsSame<Code, NormalFloat4>;

// The first code starts at bit `place`, which is 0 or 4. The second starts 16 bits further on if
// they are nibbles, and else 8. Other bits do not matter.
struct CodePair {
  unsigned word;
  int place = 0;
};

// These hold for a lane throughout a tile.
struct DequantizerConstants {
  float tensor_scale;
  float codebook_entry;  // Lane l has the value of code l % 16.
};

// It returns (code - zero point) * scale, as if computed in float32 and rounded to Element. Config
// gives Element, Code, Scale and kTensorScale. All lanes of a warp use it together.
//
// An integer becomes a float without a conversion. With its sign bit flipped, it is put into the
// last places of a power of two, which is then subtracted again together with the zero point. An
// fp4 code becomes the sign, the last two exponent bits and the first mantissa bit of a bfloat16.
// Any other 4-bit code names the lane that has its value.
template <class Config>
class Dequantizer {
  using Element = typename Config::Element;
  using Code = typename Config::Code;
  using Scale = typename Config::Scale;
  static constexpr bool kInBFloat16 = kIsSame<Element, BFloat16>;
  static constexpr bool kIntegers = kIsSame<Code, Int4> || kIsSame<Code, Int8>;
  static constexpr bool kFloat4 = kIsSame<Code, Float4> && kInBFloat16;
  static constexpr bool kIsNvfp4 = kFloat4 && kIsSame<Scale, Float8<4>>;
  // A float16 scale is the sum of two bfloat16 values. The lesser has so few bits that its product
  // with a code is exact.
  static constexpr bool kSplitsScale = kIsSame<Scale, Float16> && kInBFloat16;
  static constexpr bool kScaleFits =
      kIsSame<Scale, Element> || kSplitsScale || (kIsSame<Scale, Float8<8>> && kInBFloat16);
  // The product of two Elements is exact in float32, so one rounding in 16 bits gives the same.
  static constexpr bool kInPairs =
      kIsNvfp4 || ((kIsSame<Code, Int4> || kFloat4) && kScaleFits && !Config::kTensorScale);
  static constexpr unsigned kSign = kIsNibble<Code> ? 8 : 128;
  static constexpr int kSecond = kIsNibble<Code> ? 16 : 8;

 public:
  // NVFP4's values are exact without the tensor scale, so the accumulators take that instead.
  // Its scales also make up for all but this much of the difference in exponent bias.
  static constexpr bool kLeavesTensorScale = Config::kTensorScale && kInPairs;
  static constexpr float kLeftFactor = 0x1p8F;

  Dequantizer() = default;

  // Each code of a pair has its own scale and its own zero point.
  JC_DEVICE Dequantizer(const Vector<Scale, 2>& scales, const Vector<Int8, 2>& zero_points,
                        const DequantizerConstants& constants)
      : codebook_entry_(constants.codebook_entry) {
    const auto shift = [&](int which) {
      return static_cast<float>(static_cast<int>(kSign) + zero_points[which]);
    };
    if constexpr (kInPairs) {
      constexpr float kPower = kInBFloat16 ? 128.0F : 1024.0F;
      offsets_[0] =
          reinterpreted<float>(from_floats<Element>(kPower + shift(0), kPower + shift(1)));
      if constexpr (kIsSame<Scale, Element>) {
        scales_[0] = reinterpreted<float>(scales);
      } else if constexpr (kIsSame<Scale, Float8<8>>) {
        const unsigned powers = power<7>(scales[0]) + (power<7>(scales[1]) << 16);
        scales_[0] = reinterpreted<float>(multiply_add_pairs(powers, 0, powers));
      } else if constexpr (kLeavesTensorScale) {
        const auto factor = [&](int which) {
          return wide(scales[which]) * (0x1p126F / kLeftFactor);
        };
        scales_[0] = reinterpreted<float>(from_floats<Element>(factor(0), factor(1)));
      } else {
        const auto most = from_floats<Element>(wide(scales[0]), wide(scales[1]));
        const auto rest = [&](int which) { return wide(scales[which]) - to_float(most[which]); };
        scales_[0] = reinterpreted<float>(most);
        scales_[1] = reinterpreted<float>(from_floats<Element>(rest(0), rest(1)));
      }
    } else {
      JC_UNROLL
      for (int which = 0; which < 2; ++which) {
        offsets_[which] = static_cast<float>(1 << (23 - which * kSecond)) + shift(which);
        scales_[which] = wide(scales[which]);
        if constexpr (Config::kTensorScale) scales_[which] *= constants.tensor_scale;
      }
    }
  }

  JC_DEVICE unsigned operator()(CodePair pair) const {
    const auto scale = [&](int which) { return reinterpreted<unsigned>(scales_[which]); };
    if constexpr (kInPairs && kSplitsScale) {
      const unsigned values = exact_pair(pair);
      return multiply_add_pairs(values, scale(0), multiply_pairs<Element>(values, scale(1)));
    } else if constexpr (kInPairs) {
      return multiply_pairs<Element>(exact_pair(pair), scale(0));
    } else {
      const unsigned codes = pair.word >> pair.place;
      return reinterpreted<unsigned>(
          from_floats<Element>(exact(codes, 0) * scales_[0], exact(codes, 1) * scales_[1]));
    }
  }

 private:
  // Returns the bits of an e8m0 scale in a float with so long a mantissa. The least is subnormal.
  // The greatest stands for NaN but becomes infinite, so callers add its product with zero.
  template <int kMantissaBits>
  static JC_DEVICE unsigned power(Scale scale) {
    return max_of(unsigned{scale.bits} << kMantissaBits, 1U << (kMantissaBits - 1));
  }

  static JC_DEVICE float wide(Scale scale) {
    if constexpr (kIsSame<Scale, Float8<8>>) {
      const auto value = reinterpreted<float>(power<23>(scale));
      return multiply_add(value, 0.0F, value);
    } else if constexpr (kIsSame<Scale, Float8<4>>) {
      return to_float(to_float16(reinterpreted<Vector<Scale, 2>>(Uint16{scale.bits}))[0]);
    } else {
      return to_float(scale);
    }
  }

  JC_DEVICE unsigned exact_pair(CodePair pair) const {
    constexpr unsigned kBoth = 0x10001U;
    if constexpr (kIntegers) {
      constexpr unsigned kPower = kInBFloat16 ? 0x4300 : 0x6400;
      const unsigned codes = pair.word >> pair.place;
      return subtract_pairs<Element>(mask_and_flip(codes, 0xfU * kBoth, (kPower | kSign) * kBoth),
                                     reinterpreted<unsigned>(offsets_[0]));
    } else {
      // One multiplication copies each code to bits 6 and 12, and spares the integer units two
      // shifts. The factor 2^126 makes up for the difference in exponent bias.
      const unsigned copies = (pair.word & (0xfU * kBoth << pair.place)) * (0x1040U >> pair.place);
      const unsigned values = copies & 0x81c0U * kBoth;
      return kLeavesTensorScale ? values : multiply_pairs<Element>(values, 0x7e80U * kBoth);
    }
  }

  JC_DEVICE float exact(unsigned codes, int which) const {
    const int place = which * kSecond;
    if constexpr (kIntegers) {
      const unsigned power = (127U + 23U - place) << 23;
      const unsigned bits = mask_and_flip(codes, (2 * kSign - 1) << place, power | kSign << place);
      return reinterpreted<float>(bits) - offsets_[which];
    } else if constexpr (kIsNibble<Code>) {
      return reinterpreted<float>(
          shfl_sync(reinterpreted<unsigned>(codebook_entry_), static_cast<int>(codes >> place)));
    } else {
      const auto both = reinterpreted<Vector<Code, 2>>(static_cast<Uint16>(codes));
      return to_float(to_float16(both)[which]);
    }
  }

  float offsets_[2] = {};
  float scales_[2] = {};
  float codebook_entry_ = 0;
};

}  // namespace jc
