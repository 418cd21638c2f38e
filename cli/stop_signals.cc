#include "cli/stop_signals.h"

#include <csignal>
#include <cstdlib>
#include <ctime>

namespace flatgrad::cli {
namespace {

// `timeout` and job schedulers send one request twice: to the process, and to its group.
constexpr std::time_t kSecondsOfEcho = 2;

std::atomic<int> caught = SIGTERM;  // That of a rank which stops because another was asked to.
std::atomic<std::time_t> caught_at = 0;

void RaiseUncaught(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void Catch(int signal) {
  std::time_t first = 0;
  const std::time_t now = std::time(nullptr);
  if (!caught_at.compare_exchange_strong(first, now) && now - first > kSecondsOfEcho) {
    RaiseUncaught(signal);
  }
  caught = signal;
  StopOfSignals().Cancel();
}

}  // namespace

const Cancellation& StopOfSignals() {
  static const auto* const kStop = new Cancellation;  // A signal may come while the process exits.
  return *kStop;
}

void CatchStopSignals(bool insists) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    const bool was_ignored = std::signal(signal, Catch) == SIG_IGN;
    if (was_ignored && (!insists || signal == SIGHUP)) std::signal(signal, SIG_IGN);
  }
}

void EndByStopSignal() {
  RaiseUncaught(caught);
  std::_Exit(128 + caught);  // A container's first process ignores signals.
}

}  // namespace flatgrad::cli
