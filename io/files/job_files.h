// The files that one command or call reads and writes. Internal.
//
// It refuses (refusal.h), before any work is done, an output that cannot be written or that would
// destroy an input or another output. Links and other names for a file are seen through, and inputs
// and outputs may come in any order. An empty path is ignored. Refusals start with the output's
// path. Copies are independent, so a model can keep its own files and each call add to a copy.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"

namespace flatgrad {

class JobFiles {
 public:
  void Reads(const std::string& path);
  // Runs `work`, and adds every file and plugin that it opens on this thread, such as a model's
  // external data.
  void ReadsAllOpenedBy(absl::FunctionRef<void()> work);

  void Writes(const std::string& path);
  // For a model's new version, which may take the place of `origin` but of no other input.
  void WritesOver(const std::string& path, const std::string& origin);

  // Absolute, so that they outlast a change of the working folder.
  const std::vector<std::string>& inputs() const { return inputs_; }

  // Whatever opens a user's file for reading says so here.
  static void NoteOpened(const std::string& path);

 private:
  std::vector<std::string> inputs_;
  std::vector<std::string> outputs_;
  std::vector<std::string> replaced_;  // Outputs that exist, and so could be inputs.
};

}  // namespace flatgrad
