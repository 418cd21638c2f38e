#include "io/files/output_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <thread>

#include "io/files/input_file.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

absl::Status Write(const std::string& path, absl::string_view contents,
                   const WriteOptions& options = {}) {
  return Guarded([&] { WriteFile(path, options, [&](ByteSink sink) { sink(contents); }); });
}

TEST(WriteFile, ChangesNothingIfTheWriterRefusesHalfway) {
  const ScratchFolder folder;
  const auto produce = [](ByteSink sink) {
    sink("half");
    Refuse("no more");
  };
  for (const std::string& path : {folder.Write("old", "kept"), folder.Path("new")}) {
    ExpectRefusal(Guarded([&] { WriteFile(path, {}, produce); }), {"no more"});
  }
  EXPECT_EQ(ContentsOf(folder.Path("old")), "kept");
  EXPECT_THAT(folder.List(), ElementsAre("old"));
}

TEST(WriteFile, KeepsTheOldFileWhenSpaceRunsOut) {
  const ScratchFolder folder;
  const std::string path = folder.Write("file", "kept");
  // A limit on file size makes write() stop short and then fail, as a full disk does.
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small{1000, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status status = Write(path, std::string(2000, 'x'));
  setrlimit(RLIMIT_FSIZE, &before);

  ExpectRefusal(status, {"cannot write it", "too large"});
  EXPECT_EQ(ContentsOf(path), "kept");
  EXPECT_THAT(folder.List(), ElementsAre("file"));
}

TEST(WriteFile, FollowsALinkAndKeepsThePermissions) {
  const ScratchFolder folder;
  const std::string path = folder.Write("file", "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("file", folder.Path("link"));
  ASSERT_TRUE(Write(folder.Path("link"), "new").ok());
  EXPECT_EQ(ContentsOf(path), "new");
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST(WriteFile, SaysWhyAPathCannotBeWritten) {
  const ScratchFolder folder;
  ExpectRefusal(Write(folder.Path("missing/file"), "x"), {"No such file or directory"});
  ExpectRefusal(Write(folder.Path(""), "x"), {"Is a directory"});
}

TEST(WriteFile, RefusesAReadOnlyFileAndMakesALinksTarget) {
  const ScratchFolder folder;
  const std::string path = folder.Write("file", "kept");
  fs::permissions(path, fs::perms::owner_read);
  ExpectRefusal(Write(path, "new"), {"read-only"});
  EXPECT_EQ(ContentsOf(path), "kept");
  fs::create_symlink("later", folder.Path("link"));
  ASSERT_TRUE(Write(folder.Path("link"), "new").ok());
  EXPECT_EQ(ContentsOf(folder.Path("later")), "new");
}

TEST(WriteFile, TakesOnlyAFreeNameAndKeepsACopyAsPrivateAsItsOriginal) {
  const ScratchFolder folder;
  const std::string rows = folder.Write("rows", "secret");
  const std::string copy = folder.Path("copy");
  fs::permissions(rows, fs::perms(0644));
  EXPECT_EQ(PrivacyOfCopy({rows}, copy), Privacy::kUsual);
  EXPECT_EQ(PrivacyOfCopy({rows}, "outside"), Privacy::kOwnerOnly);  // The folder is private.
  EXPECT_EQ(PrivacyOfCopy({folder.Path("vanished")}, copy), Privacy::kOwnerOnly);
  fs::permissions(rows, fs::perms(0640));
  const WriteOptions options{PrivacyOfCopy({rows}, copy), /*only_if_free=*/true};
  ASSERT_TRUE(Write(copy, "first", options).ok());
  EXPECT_TRUE(absl::IsAlreadyExists(Write(copy, "second", options)));
  EXPECT_EQ(ContentsOf(copy), "first");
  EXPECT_EQ(fs::status(copy).permissions(), fs::perms(0600));
}

TEST(Streams, GoOnWhereTheirDescriptorIs) {
  const ScratchFolder folder;
  const Descriptor file(open(folder.Write("log", "").c_str(), O_WRONLY));
  const std::string stream = absl::StrCat("/dev/fd/", file.get());
  ASSERT_EQ(write(file.get(), "a", 1), 1);
  ASSERT_TRUE(Write(stream, "b").ok());
  LogFile(stream).Write("c");
  ASSERT_EQ(write(file.get(), "d", 1), 1);
  EXPECT_EQ(ContentsOf(folder.Path("log")), "abcd");
}

TEST(LogFile, RefusesWithNoSignalOnceItsReaderHasLeft) {
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  LogFile log(absl::StrCat("/dev/fd/", Descriptor(ends[1]).get()));
  close(ends[0]);
  ExpectRefusal(Guarded([&] { log.Write("line"); }), {"Broken pipe"});
}

TEST(PathLock, ExcludesOthersUnderAnyNameAndLeavesNothing) {
  const ScratchFolder folder;
  fs::create_symlink("file", folder.Path("link"));
  const auto lock = [&] { const PathLock second(folder.Path("link")); };
  {
    const PathLock first(folder.Path("file"));
    ExpectRefusal(Guarded(lock), {"another run"});
  }
  EXPECT_TRUE(Guarded(lock).ok());
  EXPECT_THAT(folder.List(), ElementsAre("link"));
}

TEST(Pipes, AreReadAndWrittenInPlace) {
  const ScratchFolder folder;
  const std::string path = folder.Path("pipe");
  const std::string contents(200'000, 'x');  // More than a pipe holds at once.
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  const std::jthread writer([&] { EXPECT_TRUE(Write(path, contents).ok()); });
  EXPECT_TRUE(ReadFile(path).view == contents);
  EXPECT_TRUE(fs::is_fifo(path));
}

}  // namespace
}  // namespace flatgrad
