// gpuactors._native: the bindings of the actor layer. _native.pyi describes them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include "call_base.h"
#include "ending.h"
#include "fair_lock.h"
#include "packets.h"
#include "plain.h"
#include "task.h"
#include "waker.h"

namespace ga {

// Defined by the services that are linked into this extension.
void bind_services(nb::module_&);

namespace {

using namespace nb::literals;

void bind_mailbox(nb::module_& m) {
  nb::class_<ServiceState>(m, "ServiceState")
      .def(nb::init<>())
      .def("advance", &ServiceState::advance)
      .def_prop_ro("phase", [](ServiceState& state) { return state.phase.load(); });

  nb::class_<Mailbox>(m, "Mailbox")
      .def(nb::new_([](std::size_t limit, nb::handle fault_call, bool independent) {
             return Mailbox::create(limit, Ref<CallState>(&state_of(fault_call)), independent);
           }),
           "limit"_a, "fault_call"_a, "independent"_a = false)
      .def_rw("reserved", &Mailbox::reserved)
      .def(
          "post",
          [](Mailbox& self, nb::handle call, nb::handle task, ServiceState& state,
             int last_admitted_phase, bool bounded, nb::handle admission) {
            Message& message = state_of(call);
            CallState* waiting = admission.is_none() ? nullptr : &state_of(admission);
            if (!message.native) {
              prepare_message(task, message);
              message.essential = last_admitted_phase == ServiceState::kClosed;
              // A second try after kFull finds the task already kept.
              Py_XDECREF(message.take_kept());
              message.keep(Py_NewRef(task.ptr()));
              announce_handover();
            }
            auto verdict = self.post(message, state, {last_admitted_phase, bounded, waiting});
            bool queued = verdict == Mailbox::kAccepted || (verdict == Mailbox::kFull && waiting);
            if (!queued && !message.native) Py_XDECREF(message.take_kept());
            return int(verdict);
          },
          "call"_a, "task"_a.none(), "state"_a, "last_admitted_phase"_a, "bounded"_a,
          "admission"_a.none())
      .def("withdraw", [](Mailbox& self, nb::handle a) { return self.withdraw(state_of(a)); })
      .def(
          "take",
          [](Mailbox& self, std::optional<Nanos> deadline) {
            PyObject* task = self.take(deadline.value_or(kForever));
            return task ? nb::steal(task) : nb::none();
          },
          "deadline"_a.none())
      .def("fail_pending", [](Mailbox& self, ErrorHandle& f) { self.fail_pending(f.failure); })
      .def("fail_taken", [](Mailbox& self, ErrorHandle& f) { self.fail_taken(f.failure); })
      .def("remove", [](Mailbox& self, nb::handle call) { self.remove(state_of(call)); })
      .def("close", &Mailbox::close)
      .def("claim", &Mailbox::claim)
      .def("next_priority", &Mailbox::next_priority)
      .def("hold", &Mailbox::hold)
      .def_rw("is_gathering", &Mailbox::is_gathering)
      .def("holds", &Mailbox::holds)
      .def("size", &Mailbox::size)
      .def("idle_mark", &Mailbox::idle_mark);
}

void bind_fair_lock(nb::module_& m) {
  nb::class_<FairLock>(m, "FairLock")
      .def(nb::new_([](nb::handle fault_call) {
        auto fair_lock = make_fork_safe<FairLock>();
        state_of(fault_call).watch([weak = std::weak_ptr(fair_lock)](CallState& rung) {
          if (auto alive = weak.lock(); alive && rung.failure())
            alive->fail_waiting(rung.failure());
        });
        return fair_lock;
      }))
      .def(
          "enter",
          [](FairLock& self, nb::handle r, bool shared, std::optional<double> priority) {
            self.enter(state_of(r), shared, priority);
          },
          "request"_a, "shared"_a, "priority"_a = nb::none())
      .def("leave", [](FairLock& self, nb::handle r) { self.leave(state_of(r)); })
      .def("ahead_of", [](FairLock& self, nb::handle r) { return self.ahead_of(state_of(r)); })
      .def("waiting", &FairLock::waiting)
      .def("idle_mark", &FairLock::idle_mark);
}

void bind_waker(nb::module_& m) {
  // Calls share the waker, and may outlive the loop; the descriptor must not.
  struct Owner {
    ~Owner() { waker->close(); }
    std::shared_ptr<Waker> waker = make_fork_safe<Waker>();
  };
  nb::class_<Owner>(m, "Waker")
      .def(nb::init<>())
      .def("fileno", [](Owner& self) { return self.waker->fd(); })
      .def("take", [](Owner& self) { return self.waker->take(); })
      .def("close", [](Owner& self) { self.waker->close(); })
      .def("watch", [](Owner& self, nb::handle call, std::uint64_t token) {
        state_of(call).watch([waker = self.waker, token](CallState&) { waker->ring(token); });
      });
}

void bind_notifier(nb::module_& m) {
  m.def("notifier_push", [](nb::object f) { Notifier::current->push({f.release().ptr(), true}); });
  m.def("notifier_add_user", [](std::uint64_t user) { return Notifier::current->add_user(user); });
  m.def("notifier_remove_user", [](std::uint64_t u) { return Notifier::current->remove_user(u); });
  m.def("notifier_has_users", [] { return Notifier::current->has_users(); });
  m.def("notifier_claim", [] { return Notifier::current->claim(); });
  m.def("notifier_idle_mark", [] { return Notifier::current->idle_mark(); });
  m.def("notifier_backlog", [] {
    nb::list callbacks;
    for (PyObject* callback : Notifier::current->backlog()) callbacks.append(nb::steal(callback));
    return callbacks;
  });
  m.def(
      "notifier_take",
      [](std::optional<Nanos> deadline) -> nb::object {
        std::optional<Notifier::Item> item = Notifier::current->take(0);
        if (!item) {
          WithoutGil released;
          item = Notifier::current->take(deadline.value_or(kForever));
        }
        if (!item) return nb::make_tuple(nb::none(), false);
        if (!item->object) return nb::none();
        return nb::make_tuple(nb::steal(item->object), item->call);
      },
      "deadline"_a.none());
}

void bind_packets(nb::module_& m) {
  m.def("memory_fence", [] { std::atomic_thread_fence(std::memory_order_seq_cst); });
  m.def("store_when_done", [](nb::handle call, std::uintptr_t address, std::int64_t value) {
    auto* word = reinterpret_cast<std::int64_t*>(address);
    state_of(call).watch([=](CallState&) { __atomic_store_n(word, value, __ATOMIC_RELEASE); });
  });
  m.def(
      "is_plain", [](nb::handle value, Py_ssize_t room) { return is_plain(value, room); },
      nb::arg().none(), nb::arg());
  m.def("await_readable", &packets::await_readable);
  m.def("send_now", &packets::send_now);
  m.def("receive_now", &packets::receive_now);
  nb::class_<packets::Loan>(m, "SocketLoan")
      .def(nb::init<nb::bytes, std::size_t>())
      .def("begin", &packets::Loan::begin)
      .def("end", &packets::Loan::end)
      .def("exchange", &packets::Loan::exchange);
}

void bind_process(nb::module_& m) {
  Notifier::current = new Notifier;
  pthread_atfork(nullptr, nullptr, [] {
    Notifier::current = new Notifier;
    ending::forget_parent();
    packets::waiters.store(0);
  });
  m.def("thread_serial", &thread_serial);
  m.def("set_usable_cores", &set_usable_cores);
  m.def("force_exit_status", &ending::force_status);
  m.def("fail_at_exit", &ending::fail_at_exit);
  m.def("trap_signal", &ending::trap_signal);
  m.def("note_signal", &ending::note_signal);
  m.def("await_signal", &ending::await_signal);
  m.def("expect_own_signal", [] { ending::own_signal_due.store(true); });
}

}  // namespace
}  // namespace ga

NB_MODULE(_native, m) {
  using namespace ga;
  // Daemon threads and users' globals hold instances at exit; that is no leak to warn of.
  nb::set_leak_warnings(false);
  nb::class_<ErrorHandle>(m, "NativeError")
      .def("__init__",
           [](ErrorHandle* self, std::string type, std::vector<std::string> arguments) {
             new (self) ErrorHandle{make_error(std::move(type), std::move(arguments))};
           })
      .def_prop_ro("type", [](ErrorHandle& self) { return self.failure->type; })
      .def_prop_ro(
          "arguments",
          [](ErrorHandle& self) {
            nb::list texts;  // A kernel's assert message may be in any encoding.
            for (const std::string& text : self.failure->arguments) {
              texts.append(nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace")));
            }
            return texts;
          })
      .def("observe", [](ErrorHandle& self) { return !self.failure->observed.exchange(true); });
  bind_call_base(m);
  bind_mailbox(m);
  bind_task(m);
  bind_fair_lock(m);
  bind_waker(m);
  bind_notifier(m);
  bind_packets(m);
  bind_process(m);
  bind_services(m);
}
