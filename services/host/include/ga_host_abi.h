// What a compiled module and the host runtime know of each other. Both include this file.
//
// Every kernel is compiled with it, so it includes nothing.
#pragma once

namespace ga::host {

inline constexpr unsigned kWarpSize = 32;
inline constexpr unsigned kMaxThreads = 1024;
inline constexpr unsigned kMaxSharedBytes = 227 * 1024;
inline constexpr unsigned kMaxLocalBytes = 512 * 1024;  // For each thread, as in CUDA.

// One lane's side of a warp-wide operation. It lives on that lane's stack.
struct Exchange {
  unsigned mask;    // The lanes to meet. Zero meets whichever lanes stop at the same `source`.
  unsigned source;  // The lane whose value this one wants.
  unsigned long long value;
  unsigned long long* all;  // If not null, receives the value of each lane present.

  unsigned long long result;  // The source's value, or this lane's if the source is absent.
  unsigned present;           // The lanes that took part.
  unsigned ballot;            // Those of them whose value was not zero.
};

// Where a failed assertion was. A trap has no expression, and a stack overflow no file either.
struct Failure {
  const char* expression;
  const char* file;
  unsigned line;
};

// The block that one OS thread is running.
struct Block {
  const unsigned char* params;
  const unsigned* offsets;
  unsigned index[3];
  unsigned size[3];
  unsigned grid[3];
  unsigned cooperative;

  unsigned threads;
  unsigned started;  // Threads start in order, and this many have.
  unsigned next[3];  // The index of the next to start.

  // These four suspend the calling thread of the block and run the others.
  unsigned (*barrier)(Block*, bool vote, bool whole_grid);  // Returns the number of true votes.
  void (*exchange)(Block*, Exchange*);
  void (*yield)(Block*);
  void (*fail)(Block*, const Failure*);  // Never returns.

  long long (*now)();  // In nanoseconds.
  void (*sleep_until)(long long);
  int (*print)(const char*, __builtin_va_list);
};

struct KernelEntry {
  const char* symbol;
  // Runs the block's unstarted threads one after another until there are none left.
  void (*run)(Block*);
  const unsigned* parameter_sizes;  // Ends with a zero.
  unsigned max_threads;
  unsigned static_shared_bytes;
};

struct VariableEntry {
  const char* symbol;
  const volatile void* address;
  unsigned long long size;
};

// A module exports one, as `ga_module_v1`. Each list ends with a null symbol.
struct Module {
  const KernelEntry* kernels;
  const VariableEntry* variables;
};

}  // namespace ga::host
