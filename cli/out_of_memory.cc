// The command owns its process, so unlike the library it can see every failure to allocate.
#include "cli/out_of_memory.h"

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>

#include "absl/base/config.h"
#include "api/command/command.h"
#include "cli/console.h"

#ifndef ABSL_HAVE_ADDRESS_SANITIZER  // It has operators of its own.
void* operator new(size_t size) { return flatgrad::api::AllocateOrThrow(size); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t /*size*/) noexcept { std::free(block); }
#endif

namespace flatgrad::cli {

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

}  // namespace flatgrad::cli
