#include "backends/cuda/driver/image_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "runtime/compile/weight_store.h"

namespace flatgrad::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kFingerprintBytes = 32;
constexpr char kExtension[] = ".kernel";

}  // namespace

std::string Fingerprint(absl::string_view text) {
  const auto [high, low] = runtime::DigestOf(text);
  return absl::StrCat(absl::Hex(high, absl::kZeroPad16), absl::Hex(low, absl::kZeroPad16));
}

fs::path ImageCache::UsualFolder() {
  if (const char* given = secure_getenv("FLATGRAD_KERNEL_CACHE")) return given;
  for (const auto& [variable, below] :
       {std::pair("XDG_CACHE_HOME", "flatgrad/kernels"), {"HOME", ".cache/flatgrad/kernels"}}) {
    const char* base = secure_getenv(variable);
    if (base != nullptr && *base == '/') return fs::path(base) / below;
  }
  return {};
}

ImageCache::ImageCache(fs::path folder, uintmax_t most_bytes) : most_bytes_(most_bytes) {
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat facts {};
  if (stat(folder.c_str(), &facts) == 0 && facts.st_uid == geteuid() &&
      (facts.st_mode & (S_IWGRP | S_IWOTH)) == 0) {
    folder_ = fs::absolute(folder, ignored);
  }
}

// A file is the fingerprint of an image, and then that image.
std::optional<std::string> ImageCache::Find(const std::string& name) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(folder_ / (name + kExtension), std::ios::binary).rdbuf();
  std::string image = std::move(contents).str();
  const std::string fingerprint = image.substr(0, kFingerprintBytes);
  image.erase(0, kFingerprintBytes);
  if (Fingerprint(image) != fingerprint) return std::nullopt;
  return image;
}

void ImageCache::Keep(absl::Span<const std::string> names, const std::string& image) const {
  if (folder_.empty()) return;
  const std::string fingerprint = Fingerprint(image);
  const fs::path draft = folder_ / absl::StrCat(fingerprint, "-", gettid(), kExtension);
  std::ofstream(draft, std::ios::binary) << fingerprint << image;
  std::error_code ignored;
  for (const std::string& name : names) {
    const fs::path path = folder_ / (name + kExtension);
    fs::remove(path, ignored);
    fs::create_hard_link(draft, path, ignored);
  }
  fs::remove(draft, ignored);
  if (fingerprint.front() == '0') Trim();  // One time in 16, since it looks at every file.
}

void ImageCache::Trim() const {
  struct Entry {
    time_t written;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  uintmax_t total = 0;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error), end; file != end; file.increment(error)) {
    struct stat facts {};
    if (file->path().extension() != kExtension || stat(file->path().c_str(), &facts) != 0) continue;
    entries.push_back(
        {facts.st_mtime, facts.st_size / std::max<nlink_t>(facts.st_nlink, 1), *file});
    total += entries.back().bytes;
  }
  if (total <= most_bytes_) return;
  std::ranges::sort(entries, {}, &Entry::written);
  for (auto entry = entries.begin(); total > most_bytes_ / 2; total -= entry++->bytes) {
    fs::remove(entry->path, error);
  }
}

}  // namespace flatgrad::cuda
