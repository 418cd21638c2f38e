#include "io/data/pictures/picture.h"

#include "absl/strings/match.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

constexpr char kFolder[] = "tests/io/fixtures/pictures/";  // By make_pictures.py.

std::string File(const std::string& name) { return ContentsOf(kFolder + name); }

MATCHER_P(IsWithin, levels, "") { return std::abs(std::get<0>(arg) - std::get<1>(arg)) <= levels; }

// From 0 to 255.
std::vector<int> Levels(const Picture& picture) {
  const auto narrow = []<typename Level>(const std::vector<Level>& levels) {
    std::vector<int> all(levels.begin(), levels.end());
    for (int& level : all) level /= sizeof(Level) == 1 ? 1 : 257;
    return all;
  };
  return std::visit(narrow, picture.levels);
}

// The pixels in the four corners, row by row.
std::vector<int> Corners(const Picture& picture) {
  const auto [height, width, channels] = picture.size;
  const std::vector<int> all = Levels(picture);
  std::vector<int> levels;
  for (const int64_t at : {int64_t{0}, width - 1, (height - 1) * width, height * width - 1}) {
    levels.insert(levels.end(), &all[at * channels], &all[at * channels] + channels);
  }
  return levels;
}

TEST(ReadPicture, GivesTheSameUprightPictureFromEveryKindOfFile) {
  const std::vector<int> colours = {255, 0, 0, 0, 255, 0, 0, 0, 255, 255, 255, 255};
  const std::vector<int> greys = {76, 150, 29, 255};
  const std::vector<int> greys_in_colour = {76, 76, 76, 150, 150, 150, 29, 29, 29, 255, 255, 255};
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(kFolder)) {
    const std::string name = entry.path().filename();
    if (absl::StartsWith(name, "noise")) continue;
    SCOPED_TRACE(name);
    ++files;
    const auto near = IsWithin(absl::EndsWith(name, ".jpg") ? 3 : 0);
    EXPECT_THAT(Corners(ReadPicture(File(name), {6, 10, 1})), ::testing::Pointwise(near, greys));
    EXPECT_THAT(
        Corners(ReadPicture(File(name), {70, 9, 3})),
        ::testing::Pointwise(near, absl::StartsWith(name, "grey") ? greys_in_colour : colours));
  }
  EXPECT_EQ(files, 20);
}

TEST(ReadPicture, ShrinksAndStretchesAsPillowDoes) {
  EXPECT_THAT(
      Levels(ReadPicture(File("noise.png"), {14, 7})),
      ::testing::Pointwise(IsWithin(1), Levels(ReadPicture(File("noise-resized.png"), {14, 7}))));
}

TEST(ReadPicture, CoversAndCutsAsPillowDoesWithEachFilter) {
  for (int filter = 0; filter < std::ssize(kFilterNames); ++filter) {
    const std::string expected = absl::StrCat("noise-edges-", kFilterNames[filter], ".png");
    const Framing framing{static_cast<Filter>(filter), Resizing::kCover, 13, 13};
    EXPECT_THAT(Levels(ReadPicture(File("noise-edges.png"), {10, 10}, framing)),
                ::testing::Pointwise(IsWithin(1), Levels(ReadPicture(File(expected), {10, 10}))))
        << expected;
  }
}

TEST(ReadPicture, GivesAPictureThatIsTooSmallToCutABlackBorder) {
  const Picture picture = ReadPicture(File("colour.png"), {34, 48}, {.resizing = Resizing::kNone});
  EXPECT_THAT(Corners(picture), ::testing::Each(0));
  EXPECT_EQ(Levels(picture)[48 * 3], 255);
}

TEST(ReadPicture, KeepsAJpegCentredWhenTheDecoderShrinksIt) {
  EXPECT_THAT(Levels(ReadPicture(File("noise-wave.jpg"), {8, 8, 1})),
              ::testing::Pointwise(IsWithin(6),
                                   Levels(ReadPicture(File("noise-wave-resized.png"), {8, 8, 1}))));
}

TEST(ReadPicture, KeepsSixteenBits) {
  EXPECT_THAT(
      std::get<std::vector<uint16_t>>(ReadPicture(File("noise-dim-16.png"), {2, 2, 1}).levels),
      ElementsAre(10, 20, 30, 4000));
}

TEST(ReadPicture, FindsAPngsOrientationAfterItsPixels) {
  constexpr size_t kFrameBytes = 12;  // A chunk's length, name and checksum; all that IEND has.
  std::string bytes = File("colour-turned-8.png");
  const size_t begin = bytes.find("eXIf") - 4;
  const std::string chunk =
      bytes.substr(begin, static_cast<uint8_t>(bytes[begin + 3]) + kFrameBytes);
  bytes.erase(begin, chunk.size());
  bytes.insert(bytes.size() - kFrameBytes, chunk);
  EXPECT_EQ(Levels(ReadPicture(bytes, {32, 48})),
            Levels(ReadPicture(File("colour.png"), {32, 48})));
}

TEST(ReadPicture, ReadsAPngThatUnderstatesItsWindow) {
  EXPECT_EQ(Levels(ReadPicture(File("noise-window.png"), {16, 64, 1})),
            Levels(ReadPicture(File("noise-repeated.png"), {16, 64, 1})));
}

TEST(ReadPicture, RefusesEveryCutThatLosesPixels) {
  for (const std::string name : {"colour.jpg", "colour-progressive.jpg", "colour.png"}) {
    const std::string whole = File(name);
    const std::vector<int> pixels = Levels(ReadPicture(whole, {32, 48}));
    for (size_t size = 0; size < whole.size(); ++size) {
      const auto cut = Guarded([&] { return ReadPicture(whole.substr(0, size), {32, 48}); });
      EXPECT_TRUE(!cut.ok() || Levels(*cut) == pixels) << name << " cut at " << size;
    }
    ExpectRefusal(Guarded([&] {
                    ReadPicture(whole.substr(0, whole.size() - 40), {4, 4});
                  }),
                  {"cut short"});
  }
}

TEST(ReadPicture, RefusesAHugePictureBeforeItDecodesIt) {
  std::string bytes = File("colour.jpg");
  bytes.replace(bytes.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60");  // The height and the width.
  ExpectRefusal(Guarded([&] { ReadPicture(bytes, {4, 4}); }), {"60000 by 60000", "limit"});
}

}  // namespace
}  // namespace flatgrad
