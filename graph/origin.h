// Where a node came from, in the program that its model was exported from. A rewrite hands a node's
// origin on to the nodes that stand for it.
#pragma once

#include <memory>
#include <string>

#include "absl/strings/string_view.h"

namespace flatgrad {

// Any part may be "". All are a user's text.
struct Origin {
  std::string module;  // Such as "encoder.layer.0.attention".
  std::string source;  // "FILE:LINE".
  std::string code;    // What that line says.

  bool operator==(const Origin&) const = default;
};

// Many nodes may get a copy of each part, so a longer one loses its middle.
inline constexpr size_t kMaxOriginBytes = 512;

// What a node holds: null if all parts are "", and the one that the `previous` node has if that is
// equal.
std::shared_ptr<const Origin> MakeOrigin(absl::string_view module, absl::string_view source,
                                         absl::string_view code,
                                         const std::shared_ptr<const Origin>& previous = nullptr);

// What a saved file says of its source. An absolute path loses its folders, which tell of the user
// and are of no use on another machine.
std::string SourceToSave(const Origin& origin);

// ` in "encoder.fc" at model.py:12`, or as much of that as is known.
std::string InWords(const Origin& origin);

// A path or a line of code for a terminal: as it is, but with control characters escaped.
std::string Harmless(absl::string_view text);

}  // namespace flatgrad
