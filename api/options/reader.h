// Takes one call's Options apart. Internal; a bad option is refused (refusal.h).
#pragma once

#include <limits>
#include <optional>

#include "api/cpp/boundary.h"

namespace flatgrad::api {

// Each Read leaves its target alone if the option is absent, and tells whether it was there.
class OptionReader {
 public:
  static constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

  explicit OptionReader(const Options& options) : options_(options) {}

  bool Read(const char* name, bool& target);
  bool Read(const char* name, int64_t& target, int64_t least = 0, int64_t most = kNoLimit);
  bool Read(const char* name, uint64_t& target);
  bool Read(const char* name, double& target, double least = 0, double most = 1e30);
  bool Read(const char* name, std::string& target);
  bool Read(const char* name, std::vector<std::string>& target);
  // These point into the options.
  bool Read(const char* name, const Arrays*& target);
  bool Read(const char* name, const std::atomic<bool>*& target);

  template <typename T, typename... Bounds>
  bool Read(const char* name, std::optional<T>& target, Bounds... bounds) {
    T value{};
    if (!Read(name, value, bounds...)) return false;
    target = value;
    return true;
  }

  // Refuses any option that was not asked for.
  void Finish() const;

 private:
  const Option* Find(const char* name);
  std::optional<Attr> FindAttr(const char* name, AttrType type);

  const Options& options_;
  absl::InlinedVector<absl::string_view, 16> known_;
};

}  // namespace flatgrad::api
