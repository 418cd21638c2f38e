// Compiled programs on disk, each under the names of all its kernels, so that any later process
// finds a kernel whatever it was compiled with. Any number of threads and processes may use one
// folder. Nothing here fails: what cannot be read or written is compiled again.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

#include "absl/types/span.h"

namespace flatgrad::cuda {

class ImageCache {
 public:
  // FLATGRAD_KERNEL_CACHE, or else flatgrad/kernels among the user's caches.
  static std::filesystem::path UsualFolder();

  // Its files are run, so it uses no folder that another user could write to. Past `most_bytes`
  // the older half goes.
  explicit ImageCache(std::filesystem::path folder, uintmax_t most_bytes = 512 << 20);

  std::optional<std::string> Find(const std::string& name) const;
  void Keep(absl::Span<const std::string> names, const std::string& image) const;
  void Trim() const;

 private:
  std::filesystem::path folder_;  // Empty for none.
  uintmax_t most_bytes_;
};

// 32 hexadecimal digits that stand for the text.
std::string Fingerprint(absl::string_view text);

}  // namespace flatgrad::cuda
