#include "base/os.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "base/refusal.h"

namespace flatgrad {

SharedBytes SharedBytes::Own(std::string bytes) {
  const auto owned = std::make_shared<const std::string>(std::move(bytes));
  return {*owned, owned};
}

const void* LoadSymbol(const char* module, const char* symbol) {
  void* library = dlopen(module, RTLD_NOW | RTLD_GLOBAL);
  const void* address = library == nullptr ? nullptr : dlsym(library, symbol);
  if (address == nullptr) Refuse(dlerror());
  return address;
}

void AdviseHugePages([[maybe_unused]] void* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  madvise(block, bytes, MADV_HUGEPAGE);
#endif
}

void PopulatePages([[maybe_unused]] std::byte* block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_POPULATE_WRITE
  constexpr size_t kLeastPages = 32;  // Smaller blocks are memory that malloc has used before.
  const size_t page = getpagesize();
  const size_t lead = -reinterpret_cast<uintptr_t>(block) % page;
  if (bytes < lead + kLeastPages * page) return;
  madvise(block + lead, (bytes - lead) / page * page, MADV_POPULATE_WRITE);
#endif
}

}  // namespace flatgrad
