// CUDA's maths library, on libm.
//
// The float overloads are templates, so that they give way to those of <cmath> if it is included.
#pragma once

#define GA_IF_FLOAT(T, Result) ga::host::If<ga::host::kOneOf<T, float>, Result>

// Each declares the C functions `name` and `namef`, and the overload for float.
#define GA_LIBM_1(name)                     \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  template <int = 0>                        \
  inline float name(float x) {              \
    return name##f(x);                      \
  }
#define GA_LIBM_2(name)                            \
  extern "C" double name(double, double) noexcept; \
  extern "C" float name##f(float, float) noexcept; \
  template <class T>                               \
  inline GA_IF_FLOAT(T, T) name(T x, T y) {        \
    return name##f(x, y);                          \
  }
#define GA_LIBM_WITH(name, Other)                  \
  extern "C" double name(double, Other) noexcept;  \
  extern "C" float name##f(float, Other) noexcept; \
  template <int = 0>                               \
  inline float name(float x, Other y) {            \
    return name##f(x, y);                          \
  }
#define GA_LIBM_TO(Integer, name)           \
  extern "C" Integer name(double) noexcept; \
  extern "C" Integer name##f(float) noexcept;
// What libm lacks, or gained only lately. The float form is computed in double.
#define GA_EXTRA(name, ...)                                                     \
  extern "C" inline double name(double x) noexcept { return __VA_ARGS__; }      \
  extern "C" inline float name##f(float x) noexcept { return name(double{x}); } \
  template <int = 0>                                                            \
  inline float name(float x) {                                                  \
    return name##f(x);                                                          \
  }
#define GA_CLASSIFY(name)                                          \
  template <class T>                                               \
  constexpr ga::host::If<ga::host::kFloating<T>, bool> name(T x) { \
    return __builtin_##name(x);                                    \
  }

// clang-format off
GA_LIBM_1(sqrt) GA_LIBM_1(cbrt) GA_LIBM_1(fabs) GA_LIBM_1(logb)
GA_LIBM_1(exp) GA_LIBM_1(exp2) GA_LIBM_1(exp10) GA_LIBM_1(expm1)
GA_LIBM_1(log) GA_LIBM_1(log2) GA_LIBM_1(log10) GA_LIBM_1(log1p)
GA_LIBM_1(sin) GA_LIBM_1(cos) GA_LIBM_1(tan) GA_LIBM_1(asin) GA_LIBM_1(acos) GA_LIBM_1(atan)
GA_LIBM_1(sinh) GA_LIBM_1(cosh) GA_LIBM_1(tanh) GA_LIBM_1(asinh) GA_LIBM_1(acosh) GA_LIBM_1(atanh)
GA_LIBM_1(erf) GA_LIBM_1(erfc) GA_LIBM_1(tgamma) GA_LIBM_1(lgamma)
GA_LIBM_1(j0) GA_LIBM_1(j1) GA_LIBM_1(y0) GA_LIBM_1(y1)
GA_LIBM_1(floor) GA_LIBM_1(ceil) GA_LIBM_1(trunc) GA_LIBM_1(round) GA_LIBM_1(rint)
GA_LIBM_1(nearbyint)
GA_LIBM_2(pow) GA_LIBM_2(atan2) GA_LIBM_2(hypot) GA_LIBM_2(fmod) GA_LIBM_2(remainder)
GA_LIBM_2(fmin) GA_LIBM_2(fmax) GA_LIBM_2(fdim) GA_LIBM_2(copysign) GA_LIBM_2(nextafter)
GA_LIBM_WITH(ldexp, int) GA_LIBM_WITH(scalbn, int) GA_LIBM_WITH(scalbln, long)
GA_LIBM_WITH(frexp, int*)
GA_LIBM_TO(int, ilogb) GA_LIBM_TO(long, lrint) GA_LIBM_TO(long, lround)
GA_LIBM_TO(long long, llrint) GA_LIBM_TO(long long, llround)
GA_CLASSIFY(isnan) GA_CLASSIFY(isinf) GA_CLASSIFY(isfinite) GA_CLASSIFY(signbit)

extern "C" {
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double modf(double, double*) noexcept;
float modff(float, float*) noexcept;
double remquo(double, double, int*) noexcept;
float remquof(float, float, int*) noexcept;
void sincos(double, double*, double*) noexcept;
void sincosf(float, float*, float*) noexcept;
double nan(const char*) noexcept;
float nanf(const char*) noexcept;
double jn(int, double) noexcept;
float jnf(int, float) noexcept;
double yn(int, double) noexcept;
float ynf(int, float) noexcept;
int abs(int) noexcept;
long labs(long) noexcept;
long long llabs(long long) noexcept;
}
// clang-format on

template <class T>
inline GA_IF_FLOAT(T, T) fma(T x, T y, T z) {
  return fmaf(x, y, z);
}
template <class T>
inline GA_IF_FLOAT(T, T) modf(T x, T* whole) {
  return modff(x, whole);
}
template <class T>
inline GA_IF_FLOAT(T, void) sincos(T x, T* sine, T* cosine) {
  sincosf(x, sine, cosine);
}
#define GA_ABS(T, function) \
  template <int = 0>        \
  inline T abs(T x) {       \
    return function(x);     \
  }
GA_ABS(long, labs)
GA_ABS(long long, llabs)
GA_ABS(float, fabsf)
GA_ABS(double, fabs)
#undef GA_ABS

namespace ga::host {

inline constexpr double kPi = 3.14159265358979323846, kRootTwo = 1.41421356237309504880;

// Reduced exactly first, so whole and half turns give exact results.
inline double sin_pi(double x) {
  const double turn = remainder(x, 2.0);
  return sin(kPi * (fabs(turn) > 0.5 ? copysign(1.0, turn) - turn : turn));
}
inline double cos_pi(double x) {
  const double turn = fabs(remainder(x, 2.0));
  return turn < 0.25 ? cos(kPi * turn) : sin(kPi * (0.5 - turn));
}

// Newton's method on log(erfc), which is concave, so it converges from the right of the root.
inline double inverse_erfc(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? __builtin_inf() : y == 2 ? -__builtin_inf() : nan("");
  if (y > 1) return -inverse_erfc(2 - y);
  double x = sqrt(-log(y));
  for (int step = 0; step < 8 && erfc(x) > 0; ++step) {
    x += log(erfc(x) / y) * erfc(x) / exp(-x * x) * sqrt(kPi) / 2;
  }
  return x;
}
inline double inverse_erf(double y) {
  if (!(fabs(y) < 0.5)) return copysign(inverse_erfc(1 - fabs(y)), y);
  double x = y;
  for (int step = 0; step < 6; ++step) x -= (erf(x) - y) * exp(x * x) * sqrt(kPi) / 2;
  return x;
}

// A GPU's conversions clamp to the integer's range.
template <class Integer>
inline Integer saturate(double whole) {
  constexpr bool kSigned = Integer(-1) < 0;
  constexpr Integer kMax = ~0ull >> (64 - 8 * sizeof(Integer) + kSigned), kMin = Integer(~kMax);
  if (whole != whole) return 0;
  return whole >= double(kMax) ? kMax : whole <= double(kMin) ? kMin : Integer(whole);
}

}  // namespace ga::host

GA_EXTRA(rsqrt, 1 / sqrt(x))
GA_EXTRA(rcbrt, 1 / cbrt(x))
GA_EXTRA(sinpi, ga::host::sin_pi(x))
GA_EXTRA(cospi, ga::host::cos_pi(x))
GA_EXTRA(erfinv, ga::host::inverse_erf(x))
GA_EXTRA(erfcinv, ga::host::inverse_erfc(x))
GA_EXTRA(normcdf, erfc(-x / ga::host::kRootTwo) / 2)
GA_EXTRA(normcdfinv, -ga::host::kRootTwo* ga::host::inverse_erfc(2 * x))

inline void sincospi(double x, double* s, double* c) { *s = sinpi(x), *c = cospi(x); }
inline void sincospif(float x, float* s, float* c) { *s = sinpif(x), *c = cospif(x); }
inline double rhypot(double x, double y) { return 1 / hypot(x, y); }
inline float rhypotf(float x, float y) { return rhypot(x, y); }
inline double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
inline float norm3df(float x, float y, float z) { return norm3d(x, y, z); }
inline double rnorm3d(double x, double y, double z) { return 1 / norm3d(x, y, z); }
inline float rnorm3df(float x, float y, float z) { return rnorm3d(x, y, z); }
inline double norm4d(double x, double y, double z, double w) { return hypot(norm3d(x, y, z), w); }
inline float norm4df(float x, float y, float z, float w) { return norm4d(x, y, z, w); }
inline float fdividef(float x, float y) { return x / y; }

// The fast forms are the accurate ones. <math.h> declares these names too, hence the linkage.
extern "C" {
inline float __expf(float x) noexcept { return expf(x); }
inline float __exp10f(float x) noexcept { return exp10f(x); }
inline float __logf(float x) noexcept { return logf(x); }
inline float __log2f(float x) noexcept { return log2f(x); }
inline float __log10f(float x) noexcept { return log10f(x); }
inline float __sinf(float x) noexcept { return sinf(x); }
inline float __cosf(float x) noexcept { return cosf(x); }
inline float __tanf(float x) noexcept { return tanf(x); }
inline float __tanhf(float x) noexcept { return tanhf(x); }
inline float __powf(float x, float y) noexcept { return powf(x, y); }
inline int __isnanf(float x) noexcept { return __builtin_isnan(x); }
inline int __isnan(double x) noexcept { return __builtin_isnan(x); }
inline int __isinff(float x) noexcept { return __builtin_isinf(x) != 0; }
inline int __isinf(double x) noexcept { return __builtin_isinf(x) != 0; }
inline int __finitef(float x) noexcept { return __builtin_isfinite(x); }
inline int __finite(double x) noexcept { return __builtin_isfinite(x); }
inline int __signbitf(float x) noexcept { return __builtin_signbit(x) != 0; }
inline int __signbit(double x) noexcept { return __builtin_signbit(x) != 0; }
inline void __sincosf(float x, float* s, float* c) noexcept { sincosf(x, s, c); }
}
inline float __fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline float __double2float_rn(double x) { return x; }

#define GA_TO_NEAREST(prefix, T)                      \
  inline T prefix##add_rn(T x, T y) { return x + y; } \
  inline T prefix##sub_rn(T x, T y) { return x - y; } \
  inline T prefix##mul_rn(T x, T y) { return x * y; } \
  inline T prefix##div_rn(T x, T y) { return x / y; } \
  inline T prefix##rcp_rn(T x) { return 1 / x; }      \
  inline T prefix##sqrt_rn(T x) { return sqrt(x); }
#define GA_CONVERT(T, name, Integer)                                                        \
  inline Integer __##T##2##name##_rn(T x) { return ga::host::saturate<Integer>(rint(x)); }  \
  inline Integer __##T##2##name##_rz(T x) { return ga::host::saturate<Integer>(trunc(x)); } \
  inline Integer __##T##2##name##_ru(T x) { return ga::host::saturate<Integer>(ceil(x)); }  \
  inline Integer __##T##2##name##_rd(T x) { return ga::host::saturate<Integer>(floor(x)); } \
  inline T __##name##2##T##_rn(Integer x) { return x; }
#define GA_CONVERSIONS(T)       \
  GA_CONVERT(T, int, int)       \
  GA_CONVERT(T, uint, unsigned) \
  GA_CONVERT(T, ll, long long)  \
  GA_CONVERT(T, ull, unsigned long long)
GA_TO_NEAREST(__f, float)
GA_TO_NEAREST(__d, double)
GA_CONVERSIONS(float)
GA_CONVERSIONS(double)

#undef GA_CONVERSIONS
#undef GA_CONVERT
#undef GA_TO_NEAREST
#undef GA_CLASSIFY
#undef GA_EXTRA
#undef GA_LIBM_TO
#undef GA_LIBM_WITH
#undef GA_LIBM_2
#undef GA_LIBM_1
#undef GA_IF_FLOAT
