#include "client.h"

#include "frameworks.h"

namespace ga {
namespace client {

// A sender that no mailbox holds back waits for the engine once it is this far ahead.
constexpr std::size_t kMostInlineBacklog = 4096;

// An own runner's last command that had to go through the device's mailbox. Its later ones follow.
thread_local Ref<Command> last_queued;

void add_stream(Command& command, Stream stream) {
  auto& foreign = command.extended().foreign;
  if (std::ranges::find(foreign, stream) == foreign.end()) foreign.emplace_back(stream);
}

// Sets what the command's steps imply about who else can see its memory.
void survey(Command& command) {
  // Nobody else has the array that a copy between devices goes through.
  bool crosses = command.extras && (command.extras->for_peer || !command.extras->sources.empty());
  for (std::size_t i = 0; i < command.size(); ++i) {
    const Step& step = command[i];
    command.untracked |= bool(step.untracked);
    command.visible |= !crosses && step.host && step.count > Arena::kLargestPiece;
  }
  command.each_block([&](Block& block, bool) {
    command.visible |= block.addressed.load(std::memory_order_relaxed);
    // A consumer may have used it on any stream of this thread's, just before letting go.
    bool exported =
        block.ever_exported.load() && (block.exports.load() || block.export_just_ended.load());
    command.shared |= exported || block.source.library != ForeignSource::kNone;
  });
  command.visible |= command.untracked || command.shared;
}

}  // namespace client

// Names the streams that the command must follow, and then hold back. False if holding them back
// is not enough to keep an array's owner from a stale read.
bool Client::follow_libraries(Command& command) {
  bool exported = false, torch = false, cupy = false, streams_suffice = shares_streams;
  command.each_block([&](Block& block, bool) {
    const ForeignSource& source = block.source;
    torch |= source.library == ForeignSource::kTorch;
    cupy |= source.library == ForeignSource::kCupy;
    exported |= block.ever_exported.load();
    if (block.export_just_ended.load()) block.export_just_ended.store(false);
    if (source.library != ForeignSource::kOther) return;
    streams_suffice &= source.read_only;
    if (shares_streams) client::add_stream(command, source.stream);
  });
  bool jax = exported && is_imported(GA_NAME("jax")) &&
             call_python(context.attr("_follow_jax")).ptr() == Py_True;
  if (!shares_streams) return false;
  nb::object keep;
  auto of_torch = torch || exported ? torch_stream(*engine->backend, ordinal) : std::nullopt;
  auto of_cupy = cupy || exported ? cupy_stream(ordinal, &keep) : std::nullopt;
  if (of_torch) client::add_stream(command, *of_torch);
  if (of_cupy) client::add_stream(command, *of_cupy);
  if (jax || command.extended().foreign.empty()) client::add_stream(command, kLegacyStream);
  if (keep) keep_until_end(command, std::move(keep));
  return streams_suffice;
}

void Client::keep_until_end(Command& command, nb::object object) {
  Use& held = command.extended().keeper.emplace(library_block(ForeignSource::kCupy), 0, Range{},
                                                Use::kRead);
  held.array = object.release().ptr();
}

// Raises if this thread is capturing a graph that would miss the command.
void Client::check_not_capturing(const Command& command, Stream of_service) {
  if (command[0].allocates) return;  // No graph is expected to repeat that.
  bool writes = false;
  for (std::size_t i = 0; i < command.size() && !writes; ++i) {
    writes = command[i].kernel || command[i].kind == Step::kCopy || command[i].kind == Step::kFill;
  }
  auto is_capturing = [this](Stream stream) { return engine->backend->is_capturing(stream); };
  Stream of_torch =
      writes ? torch_stream(*engine->backend, ordinal).value_or(kLegacyStream) : kLegacyStream;
  if ((of_torch != kLegacyStream && is_capturing(of_torch)) ||
      (of_service && (writes || !command[0].uses.empty()) && is_capturing(of_service)) ||
      (command.extras && std::ranges::any_of(command.extras->foreign, is_capturing))) {
    call_python(context.attr("_refuse_capture"));
  }
}

const ServiceScope* Client::service_scope() const {
  bool is_ours = !service_scopes.empty() && service_scopes.back().engine == engine.get();
  return is_ours ? &service_scopes.back() : nullptr;
}

bool Client::is_on_own_runner() const {
  const Mailbox* served = Mailbox::served();
  return served && served->independent && &served->fault_call() == &mailbox->fault_call();
}

// For an own runner: whether no command that waits behind the device's Python calls must come
// first.
bool Client::may_pass_mailbox(const Command& command) const {
  Ref<Command>& last = client::last_queued;
  if (last && !last->has(CallState::kIssued | CallState::kClaimed)) return false;
  // The runner marks a command just before the engine has it, under the lock that this waits for.
  if (std::exchange(last, {})) mailbox->size();
  const Heap& heap = *engine->heap;
  if (heap.mailbox_commands.load() == 0) return true;
  bool conflicts = command.untracked || command[0].kind == Step::kFence;
  if (heap.mailbox_untracked.load()) conflicts |= !command[0].uses.empty() || command[0].kernel;
  command.each_block([&](Block& block, bool writes) {
    if (block.kind != Block::kForeign)
      conflicts |= (writes ? block.mailbox_uses : block.mailbox_writes).load() > 0;
  });
  return !conflicts;
}

bool Client::accept_inline(Command& command) {
  const Block* own = command[0].allocates ? command[0].uses[0].block.get() : nullptr;
  bool allocated = true;
  command.each_block(
      [&](Block& block, bool) { allocated &= &block == own || block.accepted.load(); });
  if (allocated) engine->accept(Ref<Message>(&command));
  return allocated;
}

// On the lock kinds, if this thread could have the locks at once.
bool Client::accept_under_locks(Command& command) {
  auto accept = [&] { return is_open() && accept_inline(command); };
  if (!service_lock) return device_lock->if_free(false, accept);
  return device_lock->if_free(true, [&] { return service_lock->if_free(false, accept); });
}

void Client::must_precede(nb::handle call, Command& later) {
  if (!state_of(call).native) throw nb::type_error("not a device command");
  Ref<Command> source(static_cast<Command*>(&state_of(call)));
  // The Python calls ahead of it may yet send work that must come before both.
  if (!source->has(CallState::kIssued | CallState::kClaimed))
    call_python(context.attr("_await_earlier_calls"));
  engine->announce();
  Ref<CallState> ready =
      source->extras->lends_event ? source->extras->issued : Ref<CallState>(source);
  later.extended().sources.push_back({engine, std::move(source), std::move(ready)});
}

void Client::check_open() {
  if (!is_open()) call_python(context.attr("check_open"));
}

nb::object Client::send(Ref<Command> owned, SendOptions options) {
  Command& command = *owned;
  if (mailbox->origin.inherited()) check_open();
  command.heap = engine->heap.get();
  command.heap->drop_arrays();
  command.name_after_steps();
  client::survey(command);
  command.visible |= options.until != SendOptions::kAccepted;
  // Another library's array cannot wait in a queue, since its owner may use it on the next line.
  if (command.shared) {
    auto needed = follow_libraries(command) ? SendOptions::kIssued : SendOptions::kDone;
    if (options.patient) options.until = std::max(options.until, needed);
  }
  const ServiceScope* scope = service_scope();
  if (scope) command.service_stream = scope->stream;
  if (shares_streams) check_not_capturing(command, scope ? scope->handle : nullptr);
  if (engine->polls()) command.set_while_unshared(CallState::kSpinsLonger);
  if (engine->tracing()) command.extended().sent_at = now();
  PyObject* urgent;
  if (PyContextVar_Get(priority.ptr(), nullptr, &urgent) < 0) throw nb::python_error();
  command.urgent = nb::steal(urgent).ptr() == Py_True;

  const Mailbox* served = Mailbox::served();
  const bool on_own_runner = served && !device_lock && is_on_own_runner();
  const bool is_inline = device_lock || on_own_runner || served == mailbox.get();
  command.awaited =
      options.until != SendOptions::kAccepted ||
      (options.patient && is_inline && !command[0].is_fence() &&
       (command.visible || engine->backlog_of(command) >= client::kMostInlineBacklog));
  Ref<Message> issued;
  if (command.awaited || (command.extras && command.extras->lends_event)) {
    command.extended().issued = issued = Ref<Message>::adopt(new Message);
  }
  // Before the engine's thread is told to stand aside: a finaliser may run here, and wait for it.
  auto* type =
      options.call_type ? options.call_type : reinterpret_cast<PyTypeObject*>(call_type.ptr());
  nb::object call = checked(make_call(type, std::move(owned), runner.ptr()));
  SendingHabit& habit = sending_habit;
  const bool cold = engine->is_dormant();
  const bool waits_soon = habit.note_send(engine.get(), cold) && options.patient;
  std::optional<Engine::Helping> helping;
  if (command.awaited || options.issue_here || (waits_soon && cold)) {
    helping.emplace(*engine);
  } else if (waits_soon) {
    engine->leave_to_sender(habit.began() + 2 * SendingHabit::kLongestRun);
  }
  if (helping || waits_soon) command.unwatched_in = engine;

  bool sent;
  if (device_lock) {
    sent = options.patient && accept_under_locks(command);
  } else if (is_inline && (!on_own_runner || may_pass_mailbox(command))) {
    sent = is_open() && accept_inline(command);
  } else {
    sent = mailbox->post(command, *state, {.announces = false}) == Mailbox::kAccepted;
  }
  if (!sent) {
    bool helps = helping.has_value();
    helping.reset();
    try {
      call_python(attribute(context.ptr(), GA_NAME("_send_slowly")), call);
    } catch (const nb::python_error&) {
      // The exception may be kept, and its frames hold the call. Unless it was queued after all, by
      // a wait for room that ended just as it was interrupted, let its memory go.
      if (!command.state && !command.has(CallState::kIssued)) {
        command.reject(make_error("CancelledError", {"the command was never sent"}));
      }
      throw;
    }
    if (helps) helping.emplace(*engine);
  }
  if (!command.has(CallState::kIssued)) {
    if (on_own_runner) client::last_queued = Ref(&command);
  } else if (helping) {
    WithoutGil released;
    engine->issue_now(command);
    helping.reset();
  } else if (waits_soon) {
    engine->announce_if_asleep();
  } else {
    engine->announce();
  }
  helping.reset();

  bool is_over = !command.awaited ||
                 (issued->done() && !issued->failure() && options.until != SendOptions::kDone);
  if (!is_over) {
    nb::object waited =
        checked(make_call(reinterpret_cast<PyTypeObject*>(call_type.ptr()), issued, Py_None));
    call_python(context.attr("_await_issue"), call, waited, int(options.until));
  }
  return call;
}

}  // namespace ga
