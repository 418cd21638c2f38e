#include "io/files/input_file.h"

#include <unistd.h>

#include <fstream>
#include <sstream>

#include "io/files/job_files.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

TEST(ReadFile, KeepsItsBytesWhenTheFileIsOverwritten) {
  const ScratchFolder folder;
  const std::string contents(100'000, 'a');
  const SharedBytes bytes = ReadFile(folder.Write("file", contents));
  folder.Write("file", "b");
  EXPECT_TRUE(bytes.view == contents);
}

TEST(InputFile, ReadsPartsAndRefusesOnceTheFileHasChanged) {
  const ScratchFolder folder;
  for (const char* replacement : {"short", "9876543210"}) {
    const std::string path = folder.Write("file", "0123456789");
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::seconds(1));
    const InputFile part = InputFile::Open(path).Part(2).Part(5, 99);
    EXPECT_EQ(part.Read().view, "789");
    folder.Write("file", replacement);
    ExpectRefusal(Guarded([&] { part.Read(); }), {"changed while it was in use"});
  }
}

TEST(InputFile, MapsElementsOnlyOnceThatIsAskedFor) {
  const ScratchFolder folder;
  const std::string elements = "first" + std::string(2 << 20, 'a') + "last";
  const std::string path = folder.Write("file", std::string(5000, 'b') + elements + "b");
  const InputFile part = InputFile::Open(path).Part(5000, elements.size());
  const auto is_mapped = [&] {
    const SharedBytes bytes = part.ReadElements();
    std::stringstream maps;
    maps << std::ifstream("/proc/self/maps").rdbuf();
    return bytes.view == elements && maps.str().find(path) != std::string::npos;
  };
  EXPECT_FALSE(is_mapped());
  EXPECT_EXIT((InputFile::MapElements(), _exit(is_mapped())), testing::ExitedWithCode(1), "");
}

TEST(InputFile, OutlivesItsNameAndMayOutnumberTheDescriptors) {
  const ScratchFolder folder;
  const InputFile first = InputFile::Open(folder.Write("first", "kept"));
  fs::remove(folder.Path("first"));
  const std::string path = folder.Write("other", "again");
  std::vector<InputFile> files(5000);
  for (InputFile& file : files) file = InputFile::Open(path);
  EXPECT_LT(std::distance(fs::directory_iterator("/proc/self/fd"), {}), 300);
  EXPECT_EQ(first.Read().view, "kept");
  EXPECT_EQ(files.back().Read().view, "again");
}

TEST(JobFiles, SparesAnInputUnderAnyNameAndInEitherOrder) {
  const ScratchFolder folder;
  const std::string input = folder.Write("input", "rows");
  fs::create_symlink("input", folder.Path("soft"));
  fs::create_hard_link(input, folder.Path("hard"));
  for (const char* name : {"input", "./input", "soft", "hard"}) {
    JobFiles reads_first;
    reads_first.ReadsAllOpenedBy([&] { ReadFile(input); });
    ExpectRefusal(Guarded([&] { reads_first.Writes(folder.Path(name)); }), {name, "also an input"});
    JobFiles writes_first;
    writes_first.Writes(folder.Path(name));
    ExpectRefusal(Guarded([&] { writes_first.Reads(input); }), {name, "also an input"});
  }
}

TEST(JobFiles, LetsAModelReplaceItsOriginAndNothingElse) {
  const ScratchFolder folder;
  const std::string model = folder.Write("model", "");
  JobFiles files;
  files.Reads(model);
  files.Reads(folder.Write("weights", ""));
  ExpectRefusal(Guarded([&] { files.WritesOver(folder.Path("weights"), model); }), {"an input"});
  EXPECT_TRUE(Guarded([&] { files.WritesOver(model, model); }).ok());
}

TEST(JobFiles, GivesEachOutputItsOwnFileButSharesStreams) {
  const ScratchFolder folder;
  fs::create_symlink("new", folder.Path("link"));
  JobFiles files;
  for (const std::string& path : {folder.Path("new"), {"/dev/null"}, {"/dev/null"}})
    files.Writes(path);
  ExpectRefusal(Guarded([&] { files.Writes(folder.Path("link")); }), {"two of the run's files"});
  EXPECT_THAT(folder.List(), ElementsAre("link"));
}

}  // namespace
}  // namespace flatgrad
