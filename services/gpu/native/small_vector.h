// A vector that needs no allocation for its first N elements.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace ga {

template <class T, std::uint32_t N>
class SmallVector {
 public:
  SmallVector() = default;
  SmallVector(const SmallVector&) = delete;
  ~SmallVector() { clear(); }

  void clear() {
    std::destroy(begin(), end());
    if (capacity_ > N) ::operator delete(data_);
    data_ = reinterpret_cast<T*>(local_);
    size_ = 0;
    capacity_ = N;
  }
  // Replaces the contents with `size` zeroed elements.
  void reset(std::size_t size) {
    clear();
    if (size > N) grow(size);
    std::uninitialized_value_construct_n(data_, size_ = size);
  }
  template <class... Args>
  T& emplace_back(Args&&... args) {
    if (size_ == capacity_) grow(2 * capacity_);
    T* made = new (end()) T{std::forward<Args>(args)...};
    ++size_;
    return *made;
  }
  template <class Unwanted>
  void erase_if(Unwanted unwanted) {
    T* kept = std::remove_if(begin(), end(), unwanted);
    std::destroy(kept, end());
    size_ = kept - data_;
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](std::size_t i) { return data_[i]; }
  const T& operator[](std::size_t i) const { return data_[i]; }

 private:
  void grow(std::size_t capacity) {
    T* larger = static_cast<T*>(::operator new(capacity * sizeof(T)));
    std::uint32_t size = size_;
    std::uninitialized_move(begin(), end(), larger);
    clear();
    data_ = larger;
    size_ = size;
    capacity_ = capacity;
  }

  T* data_ = reinterpret_cast<T*>(local_);
  std::uint32_t size_ = 0, capacity_ = N;
  alignas(T) std::byte local_[N * sizeof(T)];
};

}  // namespace ga
