#include "io/data/task/picture_input.h"

#include "tests/io/data/files.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;

// Red and green above, blue and white below.
std::string Sample(const std::string& name) {
  return ContentsOf("tests/io/fixtures/pictures/" + name);
}

class PictureFolders : public DataFiles {
 protected:
  PictureFolders() {
    Write("pets/grey cat/1.PNG", Sample("grey.png"));
    Write("pets/grey cat/more/2.jpg", Sample("grey-16.png"));
    Write("pets/e\u0301lan/no extension", Sample("colour.png"));
    Write("pets/e\u0301lan/._no extension", "a resource fork");
    Write("pets/.thumbnails/1.png", Sample("grey.png"));
  }
  std::string Pets() const { return folder_.Path("pets"); }
};

TEST_F(PictureFolders, FoldersAreClassesAndOtherFilesAreSkipped) {
  Write("pets/grey cat/notes.txt", "hello");
  Write("pets/cover.png", Sample("grey.png"));
  std::filesystem::create_directory_symlink("..", folder_.Path("pets/grey cat/up"));
  std::filesystem::create_directory(folder_.Path("pets/newt"));
  Graph graph = Linear("3,8,8", 192, 1000);
  const Dataset data = Open(graph, {Pets() + "/"});
  EXPECT_THAT(All(data, "labels"), ElementsAre(1, 0, 0));
  EXPECT_THAT(summary_, HasSubstr("2 classes (\"grey cat\" and \"\u00E9lan\")"));
  EXPECT_THAT(warnings_,
              ElementsAre(HasSubstr("newt"), HasSubstr("notes.txt"), HasSubstr("cover.png")));
  EXPECT_NEAR(All(data, "x")[0], (1 - 0.485) / 0.229, 1e-6);

  Write("held out/\u00E9lan/a.jpg", Sample("colour.jpg"));
  EXPECT_THAT(All(Validation(graph, folder_.Path("held out")), "labels"), ElementsAre(1));
  const std::vector<Answer> answers = Run(graph, Pets()).answers;
  ASSERT_EQ(answers.size(), 4);
  EXPECT_EQ(answers[0].file, Pets() + "/cover.png");
  EXPECT_EQ(Run(graph, answers[1].file).answers.at(0).label, answers[1].label);
}

TEST_F(PictureFolders, NoClassIsLostToItsFoldersName) {
  for (const char* name : {"caf\xE8", "caf\xE9", ".NET"}) {
    Write(absl::StrCat("odd/", name, "/1.png"), Sample("grey.png"));
  }
  Graph graph = Linear("8,8", 64, 2);
  Open(graph, {folder_.Path("odd")});
  EXPECT_THAT(graph.signature().preparation.targets()[0].words,
              ElementsAre("caf\\xe8", "caf\\xe9"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("\".NET\"")));
}

TEST_F(PictureFolders, TheModelsShapeDecidesTheLayout) {
  const auto first = [&](const std::string& shape, int width, const std::string& scaling) {
    Graph graph = Linear(shape, width, 2);
    return Open(graph, {Pets()}, {.scaling = scaling, .picture_size = 8}).first_sample().at("x");
  };
  const Tensor planes = first("3,8,6", 144, "none");
  const Tensor pixels = first("8,6,3", 144, "none");
  for (int64_t at = 0; at < 144; ++at)
    EXPECT_EQ(pixels.DoubleAt(at), planes.DoubleAt(at % 3 * 48 + at / 3));
  EXPECT_EQ(pixels.DoubleAt(5 * 3 + 1), 255);  // The top right is green.
  EXPECT_EQ(first("-1,-1,-1", 192, "").shape(), Shape({1, 3, 8, 8}));
  EXPECT_FLOAT_EQ(first("8,8", 64, "").DoubleAt(0), 76 / 255.0);
  EXPECT_FLOAT_EQ(first("64", 64, "signed").DoubleAt(63), 1);
  ExpectRefusal(Opening(Linear("5", 5, 2), {Pets()}), {"\"x\"", "[5]", "no picture"});
}

TEST_F(PictureFolders, StandardScalingGivesTheTrainingPicturesAMeanOfZeroAndADeviationOfOne) {
  Write("pets/\u00FCbrig/held out.png", Sample("noise.png"));
  Graph graph = Linear("8,8", 64, 2);
  const DataOptions options = {.scaling = "standard", .split = {.part = 0.25, .shuffle = false}};
  double sum = 0;
  double squares = 0;
  for (const double x : All(Open(graph, {Pets()}, options).Subset({0, 1, 2}), "x")) {
    sum += x;
    squares += x * x;
  }
  EXPECT_NEAR(sum / 192, 0, 1e-6);
  EXPECT_NEAR(squares / 192, 1, 1e-6);
}

TEST_F(PictureFolders, DimSixteenBitPicturesKeepTheirLevels) {
  Write("dim/a/1.png", Sample("noise-dim-16.png"));
  const std::string file = Write("dim/b/1.png", Sample("noise-dim-16.png"));
  Graph graph = Linear("2,2", 4, 2);
  EXPECT_FLOAT_EQ(Run(graph, file, {"x"}).values.at("x").DoubleAt(0), 10 / 65535.0);
  // Their mean is 1015, and their deviation 1723.405.
  EXPECT_NEAR(All(Open(graph, {folder_.Path("dim")}), "x")[1], (20 - 1015) / 1723.405, 1e-5);

  graph = Linear("2,2", 4, 2);
  graph.FindLeaf(graph.Find("x"))->dtype = kUInt16;
  EXPECT_THAT(Run(graph, file, {"x"}).values.at("x").ToDoubles(), ElementsAre(10, 20, 30, 4000));
  graph.FindLeaf(graph.Find("x"))->dtype = kUInt8;
  EXPECT_THAT(Run(graph, file, {"x"}).values.at("x").ToDoubles(), ElementsAre(0, 0, 0, 16));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("16 bits")));
}

TEST_F(PictureFolders, AModelThatScalesItsInputGetsTheLevelsThatItWasMadeFor) {
  const std::string file = Write("red.png", Sample("colour.png"));
  for (const auto& [own, red] :
       {std::pair(OwnScaling{127.5, 127.5}, 255), std::pair(OwnScaling{0.45, 0.22}, 1)}) {
    Graph graph = Linear("3,8,8", 192, 2);
    graph.EditSignature().ports.inputs["x"].scales_itself = {own};
    EXPECT_EQ(Run(graph, file, {"x"}).values.at("x").DoubleAt(0), red);
  }
}

TEST_F(PictureFolders, KeptAndRedecodedPicturesAreTheSame) {
  const std::vector<PictureFile> files = ListPictures({{Pets()}}, /*labelled=*/true, warnings_);
  const PictureInput input =
      PictureInputFor({"x", kFloat32, Shape{3, 5, 5}}, {}, {}, files, /*learns=*/true, warnings_);
  EXPECT_TRUE(PictureSamples(files, input, 75)
                  ->Take({2, 0, 1})
                  .Identical(PictureSamples(files, input, 1000)->Take({2, 0, 1})));
}

TEST_F(PictureFolders, TroubleIsNamedBeforeTrainingStarts) {
  const Graph graph = Linear("8,8", 64, 2);
  ExpectRefusal(Opening(graph, {Pets() + "/e\u0301lan"}), {"one folder for each class"});
  Write("split/train/cat/1.png", Sample("grey.png"));
  ExpectRefusal(Opening(graph, {folder_.Path("split")}), {"not classes", "split/train"});
  const std::string foreign = Write("pets/owl/1.webp", "RIFF");
  ExpectRefusal(Opening(graph, {Pets()}), {"class \"owl\"", "1.webp"});
  std::filesystem::remove(foreign);
  Write("pets/grey cat/y.jpg", Sample("colour.jpg").substr(0, 300));
  Write("pets/grey cat/z.png", Sample("colour.png").substr(0, 60));
  ExpectRefusal(Opening(graph, {Pets()}), {"y.jpg", "cut short", "z.png"});
}

}  // namespace
}  // namespace flatgrad::runtime
