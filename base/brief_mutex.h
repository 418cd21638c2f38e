// A mutex that a forked child never finds locked, since a fork waits until no thread holds one.
// So it is only for short stretches that wait for nothing else and run no code of the host's, which
// might need a lock that the forking thread has. Internal.
#pragma once

#include <mutex>

namespace flatgrad::runtime {

class BriefMutex {
 public:
  // NOLINTBEGIN(readability-identifier-naming): std::lock_guard calls these.
  void lock();
  void unlock();
  // NOLINTEND(readability-identifier-naming)

 private:
  std::mutex mutex_;
};

}  // namespace flatgrad::runtime
