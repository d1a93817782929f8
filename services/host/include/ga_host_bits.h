// Integer intrinsics, min and max, and reinterpreting casts.
#pragma once

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
  x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
  x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
  x = (x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f);
  return __builtin_bswap64(x);
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline int __mulhi(int a, int b) { return static_cast<long long>(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128_t{a} * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return __uint128_t{a} * b >> 64;
}
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __hadd(int a, int b) { return (0ll + a + b) >> 1; }
inline int __rhadd(int a, int b) { return (1ll + a + b) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (0ull + a + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (1ull + a + b) >> 1; }
inline unsigned __sad(int a, int b, unsigned c) { return c + (a > b ? a - b : b - a); }
inline unsigned __usad(unsigned a, unsigned b, unsigned c) { return c + (a > b ? a - b : b - a); }

namespace ga::host {
inline unsigned long long join(unsigned low, unsigned high) { return 1ull * high << 32 | low; }
}  // namespace ga::host

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ga::host::join(low, high) << shift % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ga::host::join(low, high) >> shift % 32;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return shift < 32 ? __funnelshift_l(low, high, shift) : low;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return shift < 32 ? __funnelshift_r(low, high, shift) : high;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= (ga::host::join(low, high) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return result;
}

inline int __dp4a(char4 a, char4 b, int c) {
  return c + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned c) {
  return c + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
inline int __dp4a(int a, int b, int c) {
  return __dp4a(ga::host::bits_as<char4>(a), ga::host::bits_as<char4>(b), c);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned c) {
  return __dp4a(ga::host::bits_as<uchar4>(a), ga::host::bits_as<uchar4>(b), c);
}

// Overloads as in CUDA, so that they win against a template of the user's.
#define GA_MIN_MAX(prefix, T, A, B)                                    \
  inline T prefix##min(A a, B b) { return (T)b < (T)a ? (T)b : (T)a; } \
  inline T prefix##max(A a, B b) { return (T)b > (T)a ? (T)b : (T)a; }
#define GA_BOTH_SIGNS(T)                           \
  GA_MIN_MAX(, T, T, T)                            \
  GA_MIN_MAX(, unsigned T, unsigned T, unsigned T) \
  GA_MIN_MAX(, unsigned T, T, unsigned T)          \
  GA_MIN_MAX(, unsigned T, unsigned T, T)
#define GA_FLOATING(T, A, B, suffix)                              \
  inline T min(A a, B b) { return __builtin_fmin##suffix(a, b); } \
  inline T max(A a, B b) { return __builtin_fmax##suffix(a, b); }
GA_BOTH_SIGNS(int)
GA_BOTH_SIGNS(long)
GA_BOTH_SIGNS(long long)
GA_MIN_MAX(u, unsigned, unsigned, unsigned)
GA_MIN_MAX(ll, long long, long long, long long)
GA_MIN_MAX(ull, unsigned long long, unsigned long long, unsigned long long)
GA_FLOATING(float, float, float, f)
GA_FLOATING(double, double, double, )
GA_FLOATING(double, float, double, )
GA_FLOATING(double, double, float, )
#undef GA_FLOATING
#undef GA_BOTH_SIGNS
#undef GA_MIN_MAX

inline int __float_as_int(float x) { return ga::host::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return ga::host::bits_as<unsigned>(x); }
inline float __int_as_float(int x) { return ga::host::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return ga::host::bits_as<float>(x); }
inline long long __double_as_longlong(double x) { return ga::host::bits_as<long long>(x); }
inline double __longlong_as_double(long long x) { return ga::host::bits_as<double>(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(ga::host::join(low, high));
}
