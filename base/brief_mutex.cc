#include "base/brief_mutex.h"

#include <pthread.h>

namespace flatgrad::runtime {
namespace {

// Each holder of a mutex shares it, and a fork has it alone. A waiting fork keeps no sharer out, so
// a thread may hold several mutexes.
pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;

// In the child the thread has another id, under which it could not unlock.
[[maybe_unused]] const int kWatchesForks =
    pthread_atfork([] { pthread_rwlock_wrlock(&gate); }, [] { pthread_rwlock_unlock(&gate); },
                   [] { pthread_rwlock_init(&gate, nullptr); });

}  // namespace

void BriefMutex::lock() {
  pthread_rwlock_rdlock(&gate);
  mutex_.lock();
}

void BriefMutex::unlock() {
  mutex_.unlock();
  pthread_rwlock_unlock(&gate);
}

}  // namespace flatgrad::runtime
