// The types and functions that cuda_fp16.h and cuda_bf16.h have in common. Each includes this with
//   GA_ONE, GA_TWO  the scalar and the pair
//   GA_ONE_RAW      the struct that holds the bits of a scalar
//   GA_NAME(a, b)   an identifier with the type's word between a and b
//   GA_FORMAT       its ga::host::Float16
#include "ga_host_float16.h"

struct alignas(2) GA_ONE_RAW {
  unsigned short x;
};

struct alignas(2) GA_ONE {
  GA_ONE() = default;
  constexpr GA_ONE(GA_ONE_RAW raw) : __x(raw.x) {}
#define GA_FROM(Number) \
  GA_ONE(Number value) : __x(GA_FORMAT::narrow(value)) {}
  // clang-format off
  GA_FROM(float) GA_FROM(double) GA_FROM(int) GA_FROM(unsigned) GA_FROM(long)
  GA_FROM(unsigned long) GA_FROM(long long) GA_FROM(unsigned long long)
#undef GA_FROM

  operator float() const { return GA_FORMAT::widen(__x); }
  // clang-format on
  constexpr operator GA_ONE_RAW() const { return {__x}; }

  unsigned short __x;
};

struct alignas(4) GA_TWO {
  GA_TWO() = default;
  constexpr GA_TWO(GA_ONE x, GA_ONE y) : x(x), y(y) {}
  GA_ONE x, y;
};

// Conversions.
inline GA_ONE GA_NAME(__ushort_as_, )(unsigned short bits) { return GA_ONE_RAW{bits}; }
inline GA_ONE GA_NAME(__short_as_, )(short bits) { return GA_NAME(__ushort_as_, )(bits); }
inline unsigned short GA_NAME(__, _as_ushort)(GA_ONE a) { return a.__x; }
inline short GA_NAME(__, _as_short)(GA_ONE a) { return a.__x; }
inline GA_ONE GA_NAME(__float2, )(float a) { return a; }
inline GA_ONE GA_NAME(__double2, )(double a) { return a; }
inline float GA_NAME(__, 2float)(GA_ONE a) { return a; }

#define GA_ROUND_FROM(word, Number, mode, rounding)                        \
  inline GA_ONE GA_NAME(__##word##2, mode)(Number a) {                     \
    return GA_ONE_RAW{GA_FORMAT::narrow(a, ga::host::Rounding::rounding)}; \
  }
#define GA_ROUND_BOTH(word, Integer, mode, rounding, whole) \
  GA_ROUND_FROM(word, Integer, mode, rounding)              \
  inline Integer GA_NAME(__, 2##word##mode)(GA_ONE a) {     \
    return ga::host::saturate<Integer>(whole(a));           \
  }
#define GA_ROUND(mode, rounding, whole)                        \
  GA_ROUND_FROM(float, float, mode, rounding)                  \
  GA_ROUND_BOTH(short, short, mode, rounding, whole)           \
  GA_ROUND_BOTH(ushort, unsigned short, mode, rounding, whole) \
  GA_ROUND_BOTH(int, int, mode, rounding, whole)               \
  GA_ROUND_BOTH(uint, unsigned, mode, rounding, whole)         \
  GA_ROUND_BOTH(ll, long long, mode, rounding, whole)          \
  GA_ROUND_BOTH(ull, unsigned long long, mode, rounding, whole)
GA_ROUND(_rn, kNearest, rintf)
GA_ROUND(_rz, kToZero, truncf)
GA_ROUND(_ru, kUp, ceilf)
GA_ROUND(_rd, kDown, floorf)

inline GA_TWO GA_NAME(make_, 2)(GA_ONE x, GA_ONE y) { return {x, y}; }
inline GA_TWO GA_NAME(__halves2, 2)(GA_ONE x, GA_ONE y) { return {x, y}; }
inline GA_TWO GA_NAME(__floats2, 2_rn)(float x, float y) { return {x, y}; }
inline GA_TWO GA_NAME(__float2, 2_rn)(float a) { return {a, a}; }
inline GA_TWO GA_NAME(__float22, 2_rn)(float2 a) { return {a.x, a.y}; }
inline float2 GA_NAME(__, 22float2)(GA_TWO a) { return {a.x, a.y}; }
inline GA_ONE GA_NAME(__low2, )(GA_TWO a) { return a.x; }
inline GA_ONE GA_NAME(__high2, )(GA_TWO a) { return a.y; }
inline GA_TWO GA_NAME(__low2, 2)(GA_TWO a) { return {a.x, a.x}; }
inline GA_TWO GA_NAME(__high2, 2)(GA_TWO a) { return {a.y, a.y}; }
inline GA_TWO GA_NAME(__lows2, 2)(GA_TWO a, GA_TWO b) { return {a.x, b.x}; }
inline GA_TWO GA_NAME(__highs2, 2)(GA_TWO a, GA_TWO b) { return {a.y, b.y}; }
inline GA_TWO __lowhigh2highlow(GA_TWO a) { return {a.y, a.x}; }
inline float __low2float(GA_TWO a) { return a.x; }
inline float __high2float(GA_TWO a) { return a.y; }

// Arithmetic. A float has over twice the digits, so rounding twice gives the same as once.
#define GA_ARITHMETIC(name, pair_name, op)                                           \
  inline GA_ONE operator op(GA_ONE a, GA_ONE b) { return float(a) op float(b); }     \
  inline GA_TWO operator op(GA_TWO a, GA_TWO b) { return {a.x op b.x, a.y op b.y}; } \
  inline GA_ONE& operator op## = (GA_ONE & a, GA_ONE b) { return a = a op b; }       \
  inline GA_TWO& operator op## = (GA_TWO & a, GA_TWO b) { return a = a op b; }       \
  inline GA_ONE name(GA_ONE a, GA_ONE b) { return a op b; }                          \
  inline GA_TWO pair_name(GA_TWO a, GA_TWO b) { return a op b; }                     \
  inline GA_ONE name##_rn(GA_ONE a, GA_ONE b) { return a op b; }                     \
  inline GA_TWO pair_name##_rn(GA_TWO a, GA_TWO b) { return a op b; }                \
  inline GA_ONE name##_sat(GA_ONE a, GA_ONE b) { return __saturatef(a op b); }
GA_ARITHMETIC(__hadd, __hadd2, +)
GA_ARITHMETIC(__hsub, __hsub2, -)
GA_ARITHMETIC(__hmul, __hmul2, *)
GA_ARITHMETIC(__hdiv, __h2div, /)

inline GA_ONE operator+(GA_ONE a) { return a; }
inline GA_TWO operator+(GA_TWO a) { return a; }
inline GA_ONE operator-(GA_ONE a) { return -float(a); }
inline GA_TWO operator-(GA_TWO a) { return {-a.x, -a.y}; }
inline GA_ONE& operator++(GA_ONE& a) { return a += 1; }
inline GA_ONE& operator--(GA_ONE& a) { return a -= 1; }
inline GA_ONE operator++(GA_ONE& a, int) {
  const GA_ONE old = a;
  return ++a, old;
}
inline GA_ONE operator--(GA_ONE& a, int) {
  const GA_ONE old = a;
  return --a, old;
}

inline GA_ONE __hfma(GA_ONE a, GA_ONE b, GA_ONE c) {
  return double{float(a)} * float(b) + float(c);
}
inline GA_TWO __hfma2(GA_TWO a, GA_TWO b, GA_TWO c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
inline GA_ONE __hfma_relu(GA_ONE a, GA_ONE b, GA_ONE c) {
  const float sum = __hfma(a, b, c);
  return sum < 0 ? 0.0f : sum;
}
inline GA_TWO __hfma2_relu(GA_TWO a, GA_TWO b, GA_TWO c) {
  return {__hfma_relu(a.x, b.x, c.x), __hfma_relu(a.y, b.y, c.y)};
}
inline GA_ONE __hmin(GA_ONE a, GA_ONE b) { return fminf(a, b); }
inline GA_ONE __hmax(GA_ONE a, GA_ONE b) { return fmaxf(a, b); }
inline GA_TWO __hmin2(GA_TWO a, GA_TWO b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }
inline GA_TWO __hmax2(GA_TWO a, GA_TWO b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }

#define GA_UNARY(name, pair_name, function)                   \
  inline GA_ONE name(GA_ONE a) { return function(float(a)); } \
  inline GA_TWO pair_name(GA_TWO a) { return {name(a.x), name(a.y)}; }
#define GA_MATH(name) GA_UNARY(h##name, h2##name, name##f)
GA_UNARY(__hneg, __hneg2, -)
GA_UNARY(__habs, __habs2, fabsf)
GA_UNARY(hrcp, h2rcp, __frcp_rn)
// clang-format off
GA_MATH(sqrt) GA_MATH(rsqrt) GA_MATH(exp) GA_MATH(exp2) GA_MATH(exp10) GA_MATH(log) GA_MATH(log2)
GA_MATH(log10) GA_MATH(sin) GA_MATH(cos) GA_MATH(tanh) GA_MATH(floor) GA_MATH(ceil) GA_MATH(trunc)
GA_MATH(rint)
// clang-format on

// Comparisons. The `u` forms are true for a NaN.
#define GA_COMPARE(name, op)                                                                    \
  inline bool operator op(GA_ONE a, GA_ONE b) { return float(a) op float(b); }                  \
  inline bool __h##name(GA_ONE a, GA_ONE b) { return a op b && !__hisnan(a) && !__hisnan(b); }  \
  inline bool __h##name##u(GA_ONE a, GA_ONE b) { return a op b || __hisnan(a) || __hisnan(b); } \
  inline bool __hb##name##2(GA_TWO a, GA_TWO b) {                                               \
    return __h##name(a.x, b.x) && __h##name(a.y, b.y);                                          \
  }                                                                                             \
  inline bool operator op(GA_TWO a, GA_TWO b) { return a.x op b.x && a.y op b.y; }              \
  inline GA_TWO __h##name##2(GA_TWO a, GA_TWO b) {                                              \
    return {int{__h##name(a.x, b.x)}, int{__h##name(a.y, b.y)}};                                \
  }
        inline bool __hisnan(GA_ONE a) {
  return __builtin_isnan(float(a));
}
inline int __hisinf(GA_ONE a) { return __builtin_isinf_sign(float(a)); }
GA_COMPARE(eq, ==)
GA_COMPARE(ne, !=)
GA_COMPARE(lt, <)
GA_COMPARE(le, <=)
GA_COMPARE(gt, >)
GA_COMPARE(ge, >=)

inline GA_ONE atomicAdd(GA_ONE* address, GA_ONE value) {
  return ga::host::atomic_update(address, [value](GA_ONE old) { return old + value; });
}
inline GA_TWO atomicAdd(GA_TWO* address, GA_TWO value) {
  return ga::host::atomic_update(address, [value](GA_TWO old) { return old + value; });
}

#undef GA_COMPARE
#undef GA_MATH
#undef GA_UNARY
#undef GA_ARITHMETIC
#undef GA_ROUND
#undef GA_ROUND_BOTH
#undef GA_ROUND_FROM
#undef GA_FORMAT
#undef GA_NAME
#undef GA_TWO
#undef GA_ONE_RAW
#undef GA_ONE
