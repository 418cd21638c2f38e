// The parts of the GPU's back end that need no GPU.
#include <gmock/gmock.h>

#include <fstream>

#include "backends/cuda/driver/block_pool.h"
#include "backends/cuda/driver/calls.h"
#include "backends/cuda/driver/image_cache.h"
#include "base/refusal.h"

namespace flatgrad::cuda {
namespace {

namespace fs = std::filesystem;

class ImageCacheTest : public ::testing::Test {
 protected:
  ~ImageCacheTest() override { fs::remove_all(folder_); }

  const fs::path folder_ =
      fs::path(::testing::TempDir()) / absl::StrCat("flatgrad-images-", getpid());
};

TEST_F(ImageCacheTest, FindsAnImageUnderEachOfItsNamesUnlessItIsDamaged) {
  ImageCache(folder_).Keep({"a", "b"}, "code");
  const ImageCache cache(folder_);
  EXPECT_EQ(cache.Find("b"), "code");
  EXPECT_EQ(cache.Find("c"), std::nullopt);
  std::ofstream(folder_ / "a.kernel", std::ios::app) << "x";
  EXPECT_EQ(cache.Find("a"), std::nullopt);
  cache.Keep({"a"}, "mended");
  EXPECT_EQ(cache.Find("a"), "mended");
}

TEST_F(ImageCacheTest, RunsNothingFromAFolderThatOthersMayWriteTo) {
  ImageCache(folder_).Keep({"a"}, "code");
  fs::permissions(folder_, fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(ImageCache(folder_).Find("a"), std::nullopt);
}

TEST_F(ImageCacheTest, DropsItsOldestFilesAndNoOthers) {
  const ImageCache roomy(folder_);
  std::ofstream(folder_ / "notes.txt") << std::string(9000, 'n');
  for (const char* name : {"old", "middle", "new"})
    roomy.Keep({name}, name + std::string(900, 'x'));
  for (const char* name : {"old.kernel", "middle.kernel", "notes.txt"}) {
    fs::last_write_time(folder_ / name, fs::file_time_type::clock::now() - std::chrono::hours(1));
  }
  ImageCache(folder_, 2000).Trim();
  EXPECT_NE(roomy.Find("new"), std::nullopt);
  EXPECT_EQ(roomy.Find("middle"), std::nullopt);
  EXPECT_TRUE(fs::exists(folder_ / "notes.txt"));
}

TEST(BlockPool, UsesABlockAgainOnceItHasSettledAndFreesIdleOnesForRoom) {
  std::array<std::byte, 2> places{};
  int taken = 0;
  int settled = 0;
  BlockPool pool({[&](int64_t) { return taken < 1 ? &places[taken++] : nullptr; },
                  [&](std::byte*) { --taken; }, [&] { ++settled; }},
                 1 << 20);
  EXPECT_NE(pool.Take(1000), nullptr);
  std::shared_ptr<std::byte> held = pool.Take(1010);
  EXPECT_EQ(settled, 1);
  EXPECT_EQ(pool.Take(5000), nullptr);
  held = nullptr;
  EXPECT_NE(pool.Take(5000), nullptr);
}

TEST(SharedLibrary, AMissingOneSaysWhatToInstall) {
  EXPECT_THAT(
      std::string(Guarded([] { SharedLibrary::OfToolkit("libnothing"); }).message()),
      ::testing::ContainsRegex("libnothing.so.* does not load.*Install the CUDA [0-9]+ toolkit"));
}

}  // namespace
}  // namespace flatgrad::cuda
