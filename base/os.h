// Bytes, memory and modules from the operating system. Files are in input_file.h and output_file.h.
// Internal.
//
// Failures are refusals (see refusal.h) that give the cause; the caller adds the path.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"

namespace flatgrad {

// Read-only bytes that live as long as `owner`. With no owner, the caller keeps them alive for as
// long as anything read from them.
struct SharedBytes {
  absl::string_view view;
  std::shared_ptr<const void> owner;

  static SharedBytes Own(std::string bytes);
  SharedBytes Part(size_t offset, size_t size = absl::string_view::npos) const {
    return {view.substr(offset, size), owner};
  }
};

// The address of `symbol` in a module of ours, which the loader's search path finds. The module
// stays loaded, and its libraries' symbols are open to any that they load in turn.
const void* LoadSymbol(const char* module, const char* symbol);

// Takes the next piece of some output.
using ByteSink = absl::FunctionRef<void(absl::string_view)>;

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// A hint. `block` and `bytes` are multiples of kHugePageBytes.
void AdviseHugePages(void* block, size_t bytes);

// A hint that all of a new block is about to be written. One call then maps its pages, where the
// writing would stop at each.
void PopulatePages(std::byte* block, size_t bytes);

}  // namespace flatgrad
