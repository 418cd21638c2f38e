// The files beside a model that hold its tensors.
//
// A model comes from a stranger, so it may name only files inside its own folder, with links
// followed. The one exception is Hugging Face's cache, where each file under REPO/snapshots/ is a
// link into REPO/blobs/, and that may be a link to CACHE/blobs/XX/.
#pragma once

#include <map>
#include <string>

#include "io/files/input_file.h"

namespace flatgrad {

class ExternalData {
 public:
  explicit ExternalData(std::string folder) : folder_(std::move(folder)) {}

  // The whole file, opened once. Refuses one that is missing or outside the folder.
  const InputFile& File(const std::string& location);
  size_t opened_bytes() const { return opened_bytes_; }

 private:
  std::string folder_;
  std::map<std::string, InputFile> files_;  // By canonical path.
  std::map<std::string, const InputFile*> by_location_;
  size_t opened_bytes_ = 0;
};

}  // namespace flatgrad
