// The dequantizer converts quantised codes to 16-bit values, two at a time.
#pragma once

#include "jax_cutlass/arch/numeric.h"
#include "jax_cutlass/arch/pairs.h"
#include "jax_cutlass/arch/warp_collectives.h"

namespace jc {

template <class Code>
inline constexpr bool kIsNibble =
    kIsSame<Code, Int4> || kIsSame<Code, Float4> || kIsSame<Code, NormalFloat4>;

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
// fp4 code becomes the sign, the last two exponent bits and the first mantissa bit of an Element.
// Any other 4-bit code names the lane that has its value.
template <class Config>
class Dequantizer {
  using Element = typename Config::Element;
  using Code = typename Config::Code;
  using Scale = typename Config::Scale;
  static constexpr bool kInBFloat16 = kIsSame<Element, BFloat16>;
  static constexpr bool kIntegers = kIsSame<Code, Int4> || kIsSame<Code, Int8>;
  static constexpr bool kIsNvfp4 = kIsSame<Code, Float4> && kIsSame<Scale, Float8<4>>;
  static constexpr bool kScaleFits =
      kIsSame<Scale, Element> || (kIsSame<Scale, Float8<8>> && kInBFloat16);
  // The product of two Elements is exact in float32, so one rounding in 16 bits gives the same.
  static constexpr bool kInPairs =
      Config::kPairs && (kIsNvfp4 || (kIsNibble<Code> && !kIsSame<Code, NormalFloat4> &&
                                      kScaleFits && !Config::kTensorScale));
  static constexpr unsigned kSign = kIsNibble<Code> ? 8 : 128;
  static constexpr int kSecond = kIsNibble<Code> ? 16 : 8;  // A pair's second code starts here.

 public:
  // NVFP4's values are exact without the tensor scale, so the accumulators take that instead.
  static constexpr bool kLeavesTensorScale = Config::kTensorScale && kInPairs;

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
      } else {
        scales_[0] = reinterpreted<float>(from_floats<Element>(wide(scales[0]), wide(scales[1])));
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

  // The codes start at bits 0 and kSecond. Other bits do not matter.
  JC_DEVICE unsigned operator()(unsigned codes) const {
    if constexpr (kInPairs) {
      return multiply_pairs<Element>(exact_pair(codes), reinterpreted<unsigned>(scales_[0]));
    } else {
      return reinterpreted<unsigned>(
          from_floats<Element>(exact(codes, 0) * scales_[0], exact(codes, 1) * scales_[1]));
    }
  }

 private:
  static JC_DEVICE float wide(Scale scale) {
    if constexpr (kIsSame<Scale, Float8<8>>) {
      // The least power of two is subnormal, and the greatest exponent stands for NaN.
      const auto power = reinterpreted<float>(max_of(unsigned{scale.bits} << 23, 1U << 22));
      return multiply_add(power, 0.0F, power);
    } else if constexpr (kIsSame<Scale, Float8<4>>) {
      return to_float(to_float16(reinterpreted<Vector<Scale, 2>>(Uint16{scale.bits}))[0]);
    } else {
      return to_float(scale);
    }
  }

  JC_DEVICE unsigned exact_pair(unsigned codes) const {
    constexpr unsigned kBoth = 0x10001U;
    if constexpr (kIntegers) {
      constexpr unsigned kPower = kInBFloat16 ? 0x4300 : 0x6400;
      return subtract_pairs<Element>(mask_and_flip(codes, 0xfU * kBoth, (kPower | kSign) * kBoth),
                                     reinterpreted<unsigned>(offsets_[0]));
    } else {
      // The last factor is 2^126 or 2^14, which makes up for the difference in exponent bias.
      constexpr int kPlace = kInBFloat16 ? 6 : 9;
      const unsigned magnitudes = (codes << kPlace) & (7U << kPlace) * kBoth;
      return multiply_pairs<Element>(mask_and_flip(codes << 12, 0x8000U * kBoth, magnitudes),
                                     (kInBFloat16 ? 0x7e80U : 0x7400U) * kBoth);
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
