// The queue of the notifier thread. Any thread, with or without the GIL, hands it a Python object
// to be called or just dropped. There is one per process; a forked child gets a new one.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "process.h"

namespace ga {

class Notifier {
 public:
  struct Item {
    PyObject* object = nullptr;  // Owned.
    bool call = false;
  };

  static inline Notifier* current = nullptr;

  void push(Item item) {
    {
      std::lock_guard lock(mutex_);
      items_.push_back(item);
      ++pushed_;
    }
    wakeup_.ring();
  }

  // The thread serves while there are users. True if one must be started.
  bool add_user(std::uint64_t user) {
    std::lock_guard lock(mutex_);
    users_.insert(user);
    return !served_;
  }

  // True if it was the last.
  bool remove_user(std::uint64_t user) {
    std::lock_guard lock(mutex_);
    users_.erase(user);
    wakeup_.ring();
    return users_.empty();
  }

  bool has_users() {
    std::lock_guard lock(mutex_);
    return !users_.empty();
  }

  // True for the one thread that is to serve.
  bool claim() {
    std::lock_guard lock(mutex_);
    return !std::exchange(served_, true);
  }

  // Waits, without the GIL. An empty item gives up the claim; at the deadline there is none.
  std::optional<Item> take(Nanos deadline) {
    for (;;) {
      {
        std::lock_guard lock(mutex_);
        busy_ = !items_.empty();
        if (busy_) {
          Item item = items_.front();
          items_.pop_front();
          return item;
        }
        if (users_.empty()) {
          served_ = false;
          return Item{};
        }
      }
      Nanos left = deadline - now();
      if (left <= 0) return std::nullopt;
      wakeup_.sleep(left, [this] {
        std::lock_guard lock(mutex_);
        return !items_.empty() || users_.empty();
      });
    }
  }

  // With the GIL. New references to the callbacks that are waiting.
  std::vector<PyObject*> backlog() {
    std::lock_guard lock(mutex_);
    std::vector<PyObject*> callbacks;
    for (const Item& item : items_) {
      if (item.call) callbacks.push_back(Py_NewRef(item.object));
    }
    return callbacks;
  }

  // How many items it has ever been given, or -1 while any is unfinished.
  std::int64_t idle_mark() {
    std::lock_guard lock(mutex_);
    return busy_ || !items_.empty() ? -1 : pushed_;
  }

 private:
  Mutex mutex_;
  Wakeup wakeup_;
  std::deque<Item> items_;
  std::set<std::uint64_t> users_;
  std::int64_t pushed_ = 0;
  bool served_ = false;
  bool busy_ = false;
};

}  // namespace ga
