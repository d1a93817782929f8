// Draws out what NVRTC's debug information lacks. A pointee's alignment and an enum's sign become
// template arguments, to be read from a symbol. A struct that no code uses gets used, and so
// described.
#pragma once

namespace ga_probe {

template <int...>
struct Facts {};

template <class T, bool = __is_enum(T)>
struct Sign {
  static constexpr int value = 1;
};
template <class T>
struct Sign<T, true> {
  using Integer = __underlying_type(T);
  static constexpr int value = Integer(-1) < Integer(0) ? -1 : 1;
};

// The alignment of T, negated for a signed enum. Zero if T is incomplete.
template <class T, class = void>
struct Fact {
  static constexpr int value = 0;
  static __device__ int use() { return 0; }
};
template <class T>
struct Fact<T, decltype(void(sizeof(T)))> {
  static constexpr int value = int(alignof(T)) * Sign<T>::value;
  static __device__ int use(T* p = nullptr) { return p + 1 != p; }
};

// A pointer or a tile stands for its element.
template <class T>
struct Subject : Fact<T> {};
template <class T>
struct Subject<T*> : Fact<T> {};
template <class T>
struct Subject<ga::Tile<T>> : Fact<T> {};

template <class Kernel>
struct Probe;
template <class... Parameters>
struct Probe<void (*)(Parameters...)> {
  using Answer = Facts<Subject<Parameters>::value...>;
  static __device__ int use() {
    const int used[] = {Subject<Parameters>::use()...};
    return used[0];
  }
};

}  // namespace ga_probe

#define GA_PROBE(name, ...)                                                \
  __global__ void name(ga_probe::Probe<decltype(&__VA_ARGS__)>::Answer*) { \
    ga_probe::Probe<decltype(&__VA_ARGS__)>::use();                        \
  }
