// Files that hold something of a user's rows are as private as the rows.
#include "tests/cli/shell.h"

namespace flatgrad {
namespace {

using PrivateRows = ShellTest;

TEST_F(PrivateRows, StayPrivateInWhatCheckWrites) {
  folder_.Write("log.json", R"({"inputs": [{"name": "x", "dtype": "float32", "shape": [-1]}],
    "nodes": [{"op": "log", "inputs": ["x"], "outputs": ["y"]}], "outputs": ["y"]})");
  Save("rows.npz", {{"x", Tensor::FromDoubles({kFloat32, {2}}, {1, -1})}});
  for (const char* mode : {"644", "600"}) {
    Shell(absl::StrCat("umask 022; chmod 644 log.json; chmod ", mode, " rows.npz; ",
                       "flatgrad check log.json -i rows.npz --report page --extract . >&2; ",
                       "stat -c %a page fault-1.fg"));
    EXPECT_EQ(out_, absl::StrCat(mode, "\n", mode, "\n")) << err_;
  }
}

TEST_F(PrivateRows, StayPrivateInTheirAnswers) {
  folder_.Write("rows.csv", "id,x,kind\nann,1,low\nbob,2,low\ncid,8,high\ndee,9,high\n");
  Shell("umask 022; chmod 644 rows.csv; flatgrad train --data rows.csv --epochs 1 --l2 0 -o m.fg");
  for (const char* mode : {"644", "600"}) {
    Shell(absl::StrCat("umask 022; chmod ", mode, " rows.csv; ",
                       "flatgrad run m.fg -i rows.csv -o answers.csv && stat -c %a answers.csv; ",
                       "grep -c ann answers.csv"));
    EXPECT_EQ(out_, absl::StrCat(mode, "\n1\n")) << err_;
  }
}

}  // namespace
}  // namespace flatgrad
