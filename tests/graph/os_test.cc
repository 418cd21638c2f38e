#include "flatgrad/graph/os.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <thread>

#include "flatgrad/tests/graph/helpers.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

absl::Status Write(const std::string& path, absl::string_view contents) {
  return Guarded([&] { WriteFileAtomically(path, [&](ByteSink sink) { sink(contents); }); });
}

TEST(WriteFileAtomically, LeavesAMappingOfTheOldFileIntact) {
  const ScratchFolder folder;
  const std::string path = folder.Write("file", "the old contents");
  const SharedBytes old = MapFile(path);
  ASSERT_TRUE(Write(path, old.view.substr(4)).ok());
  EXPECT_EQ(old.view, "the old contents");
  EXPECT_EQ(ContentsOf(path), "old contents");
  EXPECT_THAT(folder.List(), ElementsAre("file"));
}

TEST(WriteFileAtomically, ChangesNothingIfTheWriterRefusesHalfway) {
  const ScratchFolder folder;
  const auto produce = [](ByteSink sink) {
    sink("half");
    Refuse("no more");
  };
  for (const std::string& path : {folder.Write("old", "kept"), folder.Path("new")}) {
    ExpectRefusal(Guarded([&] { WriteFileAtomically(path, produce); }), {"no more"});
  }
  EXPECT_EQ(ContentsOf(folder.Path("old")), "kept");
  EXPECT_THAT(folder.List(), ElementsAre("old"));
}

TEST(WriteFileAtomically, KeepsTheOldFileWhenSpaceRunsOut) {
  const ScratchFolder folder;
  const std::string path = folder.Write("file", "kept");
  // A limit on file size makes write() stop short and then fail, as a full disk does.
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small{1000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status status = Write(path, std::string(2000, 'x'));
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);

  ExpectRefusal(status, {"cannot write it", "too large"});
  EXPECT_EQ(ContentsOf(path), "kept");
  EXPECT_THAT(folder.List(), ElementsAre("file"));
}

TEST(WriteFileAtomically, FollowsALinkAndKeepsThePermissions) {
  const ScratchFolder folder;
  const std::string path = folder.Write("file", "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("file", folder.Path("link"));
  ASSERT_TRUE(Write(folder.Path("link"), "new").ok());
  EXPECT_EQ(ContentsOf(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST(WriteFileAtomically, SaysWhyAPathCannotBeWritten) {
  const ScratchFolder folder;
  ExpectRefusal(Write(folder.Path("missing/file"), "x"), {"No such file or directory"});
  ExpectRefusal(Write(folder.Path(""), "x"), {"Is a directory"});
}

TEST(Pipes, AreReadAndWrittenInPlace) {
  const ScratchFolder folder;
  const std::string path = folder.Path("pipe");
  const std::string contents(200'000, 'x');  // More than a pipe holds at once.
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  const std::jthread writer([&] { EXPECT_TRUE(Write(path, contents).ok()); });
  EXPECT_TRUE(MapFile(path).view == contents);
  EXPECT_TRUE(fs::is_fifo(path));
}

}  // namespace
}  // namespace flatgrad
