// Runs the threads of a block on one OS thread.
//
// A fibre runs thread after thread in a plain loop. Only when one of them has to wait does it keep
// that fibre, and a new one takes over the loop, so a kernel with no barrier never switches.
//
// Work goes in rounds. In a round, every thread that can run does so until it waits or ends.
// Between rounds nothing is running, so a thread that is not waiting has ended, and no barrier
// needs to count exits.
#pragma once

#include <cstdint>
#include <string>

#include "fibre.h"
#include "grid.h"

namespace ga::host {

// Used by one OS thread at a time. Too large for a stack.
class BlockRunner : private Block {
 public:
  BlockRunner();

  // Returns early if the grid is abandoned. A failure faults the device.
  void run(Grid& grid, std::uint64_t block_number);

 private:
  struct Thread {
    FibreContext context;
    Exchange* exchange;  // Meaningful while its bit is set in `exchanging_`.
  };
  struct Queue {
    std::uint16_t items[kMaxThreads];
    unsigned size = 0;
  };
  static constexpr unsigned kWarps = kMaxThreads / kWarpSize;

  // On fibres.
  static void fibre_main(void*);
  static unsigned on_barrier(Block*, bool vote, bool whole_grid);
  static void on_exchange(Block*, Exchange*);
  static void on_yield(Block*);
  static void on_fail(Block*, const Failure*);
  unsigned current() const;
  FibreContext* successor();

  // On the OS thread's own stack.
  void reset(const Grid&, std::uint64_t block_number);
  bool start_threads(Grid&);
  bool plan_round(Grid&);
  void release_warp(unsigned warp, unsigned elsewhere);
  void deliver(unsigned warp, unsigned lanes);
  void report(Grid&, Status, const std::string& what, bool name_thread);

  Stacks stacks_;
  FibreContext home_, fresh_, spent_;
  Thread threads_[kMaxThreads];
  void (*entry_)(Block*);

  Queue ready_, at_barrier_, yielded_;
  unsigned resumed_;  // How many of `ready_` have run in this round. Zero in the first round.
  unsigned exchanging_[kWarps] = {};
  unsigned exchangers_ = 0;
  unsigned votes_, last_votes_;
  bool grid_barrier_;
  const Failure* failure_;
};

}  // namespace ga::host
