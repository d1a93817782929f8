#pragma once

#include "../cooperative_groups.h"

namespace cooperative_groups {

template <class Value, class Combine>
Value reduce(const coalesced_group& group, Value value, Combine combine) {
  return ga::host::fold(group.ga_lanes(), value, combine);
}

}  // namespace cooperative_groups
