// One list after another. Internal.
#pragma once

namespace flatgrad {

template <typename List, typename More = List>
List Joined(List first, const More& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace flatgrad
