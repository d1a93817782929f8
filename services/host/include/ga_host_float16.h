// Conversions for a 16-bit float with `kFraction` stored bits of significand.
#pragma once

namespace ga::host {

enum class Rounding { kNearest, kToZero, kUp, kDown };

template <int kFraction>
struct Float16 {
  static constexpr int kBias = (1 << (14 - kFraction)) - 1;
  static constexpr unsigned kSign = 0x8000, kNan = 0x7fff;
  static constexpr unsigned kInfinity = kNan >> kFraction << kFraction;

  static float widen(unsigned short bits) {
    if constexpr (kBias == 127) return __uint_as_float(unsigned{bits} << 16);
    const unsigned size = bits & ~kSign, aligned = size << (23 - kFraction);
    // Scaling moves the exponent to float's bias, and normalises a subnormal on the way.
    const float value = size >= kInfinity
                            ? __uint_as_float(aligned | 0x7f800000)
                            : __uint_as_float(aligned) * __uint_as_float((254 - kBias) << 23);
    return bits & kSign ? -value : value;
  }

  static unsigned short narrow(double value, Rounding rounding = Rounding::kNearest) {
    if (value != value) return kNan;
    const unsigned long long bits = __double_as_longlong(value);
    const unsigned sign = bits >> 48 & kSign;
    if (value == 0 || __builtin_isinf(value)) return sign | (value == 0 ? 0 : kInfinity);

    const int exponent = min(int(bits >> 52 & 0x7ff) - 1023 + kBias, 2 * kBias + 1);
    const unsigned long long significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
    const int dropped = min(52 - kFraction + max(1 - exponent, 0), 63);
    const unsigned long long rest = significand & ((1ull << dropped) - 1);
    const unsigned long long tie = 1ull << (dropped - 1);
    // The leading one of a normal number adds the last step of the exponent.
    unsigned size = (max(exponent - 1, 0) << kFraction) + (significand >> dropped);

    const bool outwards = rounding == (sign ? Rounding::kDown : Rounding::kUp);
    const bool nearest = rounding == Rounding::kNearest;
    size += nearest ? rest > tie || (rest == tie && size % 2 == 1) : outwards && rest != 0;
    return sign | min(size, nearest || outwards ? kInfinity : kInfinity - 1);
  }
};

}  // namespace ga::host
