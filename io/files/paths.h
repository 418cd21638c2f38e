// Questions about paths, which neither throw nor refuse. Links are followed, and what cannot be
// looked at counts as missing. Internal.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace flatgrad {

bool Exists(const std::string& path);
bool IsFile(const std::string& path);  // A regular one, and no pipe or device.
bool IsFolder(const std::string& path);

// For a path that must outlast a change of the working folder. Empty if the path is.
std::string Absolute(const std::string& path);

// In any letter case.
bool HasExtension(absl::string_view path, std::initializer_list<absl::string_view> extensions);

// Of all that lies directly in it, as far as it can be listed.
std::vector<std::string> NamesInside(const std::string& folder);

// As people count: "part-2" comes before "part-10".
void SortNaturally(std::vector<std::string>& names);

}  // namespace flatgrad
