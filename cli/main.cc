// The command owns its process, so unlike the library it can see every failure to allocate.
#include <fcntl.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>

#include "absl/base/config.h"
#include "cli/verbs.h"
#include "hwy/targets.h"

#ifndef ABSL_HAVE_ADDRESS_SANITIZER  // It has operators of its own.
void* operator new(size_t size) { return flatgrad::api::AllocateOrThrow(size); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*size*/) noexcept { std::free(block); }
#endif

namespace flatgrad::cli {
namespace {

// Otherwise the first file to be opened would take a closed stream's number, and what is printed.
void FillClosedStreams() {
  for (int stream = 0; stream < 3; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

// A lack of memory or of threads may come where nothing can catch it: in a destructor, or in one of
// oneTBB's threads as it starts the next. After this call it ends the command like any other error.
void ReportUncaughtShortages() {
  static const std::terminate_handler kUsual = std::set_terminate([] {
    static std::recursive_mutex first;  // Several threads may come at once.
    first.lock();
    if (const std::exception_ptr uncaught = std::current_exception()) {
      try {
        ReportError(api::Attempt([&] { std::rethrow_exception(uncaught); }));
        std::_Exit(kBadInput);
      } catch (const std::bad_alloc&) {
        std::fputs("RESOURCE_EXHAUSTED: out of memory, with none left to say more\n", stderr);
        std::_Exit(kBadInput);
      } catch (...) {
        kUsual();
      }
    }
    kUsual();
  });
}

ExitStatus Main(int argc, const char* const* argv) {
  FillClosedStreams();
  // A closed pipe and a full quota become failed writes.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  ReportUncaughtShortages();
  ExitStatus outcome = kDone;
  const absl::Status status = api::Attempt([&] {
    api::Invocation invocation{.warn = Warn};
    const Action action = ParseCommandLine(argc, argv, invocation);
    if (action == nullptr) return;
    if (!invocation.own().avx512) hwy::DisableTargets(HWY_AVX3 | HWY_AVX3_DL);
    invocation.Perform([&] { outcome = action(invocation); });
  });
  if (!status.ok()) ReportError(status);
  return status.ok() ? outcome : kBadInput;
}

}  // namespace
}  // namespace flatgrad::cli

int main(int argc, char** argv) { return flatgrad::cli::Main(argc, argv); }
