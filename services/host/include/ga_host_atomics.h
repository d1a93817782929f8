// Atomics, for the types that CUDA has them for, so that what compiles here compiles there.
#pragma once

namespace ga::host {

// Stronger than CUDA's relaxed atomics, and free on x86-64.
inline constexpr int kOrder = __ATOMIC_SEQ_CST;

template <class T, class Change>
inline T atomic_update(T* address, Change change) {
  T old, changed;
  __atomic_load(address, &old, kOrder);
  do {
    changed = change(old);
    if (__builtin_memcmp(&old, &changed, sizeof old) == 0) return poll(), old;
  } while (!__atomic_compare_exchange(address, &old, &changed, true, kOrder, kOrder));
  return old;
}

template <class T>
inline T atomic_add(T* address, T value) {
  if (value == 0) poll();
  return __atomic_fetch_add(address, value, kOrder);
}

template <class T>
inline T atomic_exchange(T* address, T value) {
  T old;
  __atomic_exchange(address, &value, &old, kOrder);
  if (old == value) poll();
  return old;
}

// A plain load first, since a failed locked instruction still takes the cache line.
template <class T>
inline T atomic_cas(T* address, T expected, T value) {
  const T seen = __atomic_load_n(address, kOrder);
  if (seen != expected || seen == value) return poll(), seen;
  __atomic_compare_exchange_n(address, &expected, value, false, kOrder, kOrder);
  return expected;
}

}  // namespace ga::host

#define GA_SCOPES(name, T, parameters, ...)                \
  inline T name parameters { return __VA_ARGS__; }         \
  inline T name##_block parameters { return __VA_ARGS__; } \
  inline T name##_system parameters { return __VA_ARGS__; }
#define GA_ATOMIC(name, T, ...) GA_SCOPES(name, T, (T * p, T v), __VA_ARGS__)
#define GA_UPDATE(name, T, ...) \
  GA_ATOMIC(name, T, ga::host::atomic_update(p, [v](T old) -> T { return __VA_ARGS__; }))
#define GA_CAS(T) GA_SCOPES(atomicCAS, T, (T * p, T old, T v), ga::host::atomic_cas(p, old, v))

#define GA_ORDER_AND_BITS(T)                 \
  GA_UPDATE(atomicMin, T, v < old ? v : old) \
  GA_UPDATE(atomicMax, T, v > old ? v : old) \
  GA_UPDATE(atomicAnd, T, (old & v))         \
  GA_UPDATE(atomicOr, T, old | v)            \
  GA_UPDATE(atomicXor, T, old ^ v)
#define GA_INTEGER(T)                                 \
  GA_ORDER_AND_BITS(T)                                \
  GA_CAS(T)                                           \
  GA_ATOMIC(atomicAdd, T, ga::host::atomic_add(p, v)) \
  GA_ATOMIC(atomicExch, T, ga::host::atomic_exchange(p, v))

GA_INTEGER(int)
GA_INTEGER(unsigned)
GA_INTEGER(unsigned long long)
GA_ORDER_AND_BITS(long long)
GA_CAS(unsigned short)
GA_ATOMIC(atomicSub, int, ga::host::atomic_add(p, -v))
GA_ATOMIC(atomicSub, unsigned, ga::host::atomic_add(p, -v))
GA_ATOMIC(atomicExch, float, ga::host::atomic_exchange(p, v))
GA_UPDATE(atomicAdd, float, old + v)
GA_UPDATE(atomicAdd, double, old + v)
GA_UPDATE(atomicInc, unsigned, old >= v ? 0 : old + 1)
GA_UPDATE(atomicDec, unsigned, old == 0 || old > v ? v : old - 1)

#undef GA_INTEGER
#undef GA_ORDER_AND_BITS
#undef GA_CAS
#undef GA_UPDATE
#undef GA_ATOMIC
#undef GA_SCOPES

// Each element is added atomically, but not the vector as a whole.
inline float2 atomicAdd(float2* p, float2 v) {
  return {atomicAdd(&p->x, v.x), atomicAdd(&p->y, v.y)};
}
inline float4 atomicAdd(float4* p, float4 v) {
  return {atomicAdd(&p->x, v.x), atomicAdd(&p->y, v.y), atomicAdd(&p->z, v.z),
          atomicAdd(&p->w, v.w)};
}
