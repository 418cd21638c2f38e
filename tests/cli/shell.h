// A fixture that runs the built command in a folder of its own.
#pragma once

#include <sys/wait.h>

#include "io/arrays/array_file.h"
#include "tests/graph/helpers.h"

namespace flatgrad {

class ShellTest : public ::testing::Test {
 protected:
  void Save(const std::string& name, const NamedTensors& arrays) const {
    OrRefuse(SaveArrayFile(arrays, folder_.Path(name)));
  }
  NamedTensors Load(const std::string& name) const {
    return ValueOrFail(LoadArrayFile(folder_.Path(name)));
  }

  // Runs a line of shell in the folder, and keeps what it writes in out_ and err_.
  int Shell(const std::string& line) {
    const std::string script =
        streams_.Write("script", absl::StrCat("flatgrad() { '" FLATGRAD_PROGRAM "' \"$@\"; }; cd '",
                                              folder_.Path(""), "'\n", line));
    const std::string call = absl::StrCat("bash -o pipefail '", script, "' >'",
                                          streams_.Path("out"), "' 2>'", streams_.Path("err"), "'");
    const int status = std::system(call.c_str());  // NOLINT(bugprone-command-processor)
    out_ = ContentsOf(streams_.Path("out"));
    err_ = ContentsOf(streams_.Path("err"));
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  const std::string& Do(const std::string& arguments) {
    EXPECT_EQ(Shell("flatgrad " + arguments), 0) << arguments << "\n" << err_;
    return out_;
  }

  void ExpectBadInput(const std::string& arguments, const std::vector<std::string>& words) {
    SCOPED_TRACE(arguments);
    const std::vector<std::string> before = folder_.List();
    EXPECT_EQ(Shell("flatgrad " + arguments), 2);
    for (const std::string& word : words) EXPECT_THAT(err_, ::testing::HasSubstr(word));
    EXPECT_THAT(folder_.List(), ::testing::UnorderedElementsAreArray(before));
  }

  ScratchFolder folder_;
  ScratchFolder streams_;
  std::string out_;
  std::string err_;
};

}  // namespace flatgrad
