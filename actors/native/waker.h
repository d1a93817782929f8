// Tells one event loop which calls have ended, through a descriptor that it watches. The loop's
// thread reads; any thread rings, without the GIL. Ringing a loop that is gone does nothing.
#pragma once

#include <sys/eventfd.h>

#include <system_error>
#include <vector>

#include "process.h"

namespace ga {

class Waker {
 public:
  Waker() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  ~Waker() { close(); }

  int fd() const { return fd_; }

  void ring(std::uint64_t token) {
    std::lock_guard lock(mutex_);
    if (fd_ < 0) return;
    tokens_.push_back(token);
    if (tokens_.size() == 1) eventfd_write(fd_, 1);
  }

  std::vector<std::uint64_t> take() {
    if (origin_.inherited()) return {};  // Reading would steal the parent's wake-up.
    std::lock_guard lock(mutex_);
    eventfd_t ignored;
    if (fd_ >= 0) eventfd_read(fd_, &ignored);
    return std::exchange(tokens_, {});
  }

  void close() {
    if (origin_.inherited()) return;
    std::lock_guard lock(mutex_);
    if (fd_ >= 0) ::close(std::exchange(fd_, -1));
  }

 private:
  const ForkMark origin_{};
  Mutex mutex_;
  int fd_;
  std::vector<std::uint64_t> tokens_;
};

}  // namespace ga
