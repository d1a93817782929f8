#pragma once

#include "../cooperative_groups.h"

namespace cooperative_groups {

template <class Value, class Combine = plus<Value>>
Value inclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
  return ga::host::fold(group.ga_lanes(), value, combine, ~0u >> (31 - ga::host::lane()));
}

template <class Value, class Combine = plus<Value>>
Value exclusive_scan(const coalesced_group& group, Value value, Combine combine = {}) {
  value = ga::host::fold(group.ga_lanes(), value, combine, (1u << ga::host::lane()) - 1);
  return group.thread_rank() == 0 ? Value{} : value;
}

}  // namespace cooperative_groups
