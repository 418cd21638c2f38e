// The options "device" and "precision", as a back end. Internal.
#pragma once

#include <optional>

#include "absl/strings/string_view.h"
#include "runtime/compile/backend.h"

namespace flatgrad::api {

struct DeviceChoice {
  bool is_cuda = false;
  std::optional<int> index;  // Without one, that of the process among those of `mpirun` here.

  // From cpu, cuda or cuda:N. Refuses (refusal.h) anything else.
  static DeviceChoice Named(absl::string_view name);
  bool operator==(const DeviceChoice&) const = default;
};

// The CPU if nothing is chosen. Refuses a device that the machine lacks, and says what it needs.
const runtime::Backend& BackendFor(const std::optional<DeviceChoice>& choice,
                                   runtime::Precision precision);

}  // namespace flatgrad::api
