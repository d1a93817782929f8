// The little of <type_traits> that the other headers need.
#pragma once

namespace ga::host {

template <bool Condition, class T>
struct EnableIf {};
template <class T>
struct EnableIf<true, T> {
  using type = T;
};
template <bool Condition, class T>
using If = typename EnableIf<Condition, T>::type;

template <class T>
struct Unreferenced : EnableIf<true, T> {};
template <class T>
struct Unreferenced<T&> : EnableIf<true, T> {};

// A parameter of this type is converted to T, and plays no part in deducing it.
template <class T>
using Converted = If<true, T>;

template <class T, class... Choices>
inline constexpr bool kOneOf = (__is_same(T, Choices) || ...);

template <class T>
inline constexpr bool kFloating = kOneOf<T, float, double>;

// The preprocessor cannot pick it out: a comma may be inside template arguments.
constexpr int first(int value, int = 0, int = 0) { return value; }

template <class To, class From>
inline To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace ga::host

// NVRTC has these built in. Once the standard library's are declared, they are chosen instead.
namespace std {
namespace ga_builtin {
template <class T, class... Outranked>
constexpr auto&& move(T&& value, Outranked...) {
  return static_cast<typename ga::host::Unreferenced<T>::type&&>(value);
}
template <class T, class... Outranked>
constexpr T&& forward(typename ga::host::Unreferenced<T>::type& value, Outranked...) {
  return static_cast<T&&>(value);
}
}  // namespace ga_builtin
using namespace ga_builtin;
}  // namespace std
