// Two small operations on lists. Internal.
#pragma once

#include <algorithm>

namespace flatgrad {

// One list after another.
template <typename List, typename More = List>
List Joined(List first, const More& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

template <typename List>
void SortDistinct(List& list) {
  std::ranges::sort(list);
  list.erase(std::unique(list.begin(), list.end()), list.end());
}

}  // namespace flatgrad
