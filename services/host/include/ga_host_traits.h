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

// A parameter of this type is converted to T, and plays no part in deducing it.
template <class T>
using Converted = If<true, T>;

template <class T, class... Choices>
inline constexpr bool kOneOf = (__is_same(T, Choices) || ...);

template <class T>
inline constexpr bool kFloating = kOneOf<T, float, double>;

template <class To, class From>
inline To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace ga::host
