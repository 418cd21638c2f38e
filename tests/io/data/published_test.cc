#include "io/models/beside/configs.h"

#include "io/models/signature/signature_text.h"
#include "tests/io/data/files.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;

constexpr char kPictures[] = "tests/io/fixtures/pictures/";

class Published : public DataFiles {
 protected:
  Graph Beside(const std::string& file, const std::string& config,
               const std::string& shape = "3,-1,-1", int width = 300) {
    std::filesystem::remove_all(folder_.Path("model"));
    Write("model/" + file, config);
    Write("model/onnx/model.onnx", "");
    Graph graph = Linear(shape, width, 2);
    ReadPublishedPictures(folder_.Path("model/onnx"), graph);
    return graph;
  }
  Tensor Pixels(const Graph& graph, const std::string& picture) {
    return Run(graph, kPictures + picture, {"x"}).values.at("x");
  }

  // That the model gets Pillow's cut of 10 by 10, from a bicubic resizing to 33 by 13.
  void ExpectTheCut(const Graph& graph, double mean, double deviation) {
    Graph plain = Linear("3,10,10", 300, 2);
    plain.EditSignature().ports.inputs["x"].scales_itself = {OwnScaling()};
    const Tensor levels = Pixels(plain, "noise-edges-bicubic.png");
    const Tensor pixels = Pixels(graph, "noise-edges.png");
    ASSERT_EQ(pixels.shape(), levels.shape());
    for (int64_t at = 0; at < levels.size(); ++at) {
      ASSERT_NEAR(255 * (pixels.DoubleAt(at) * deviation + mean), levels.DoubleAt(at), 1.01) << at;
    }
  }
};

constexpr char kFile[] = "preprocessor_config.json";
constexpr char kClip[] = R"({"feature_extractor_type": "CLIPFeatureExtractor", "size": 13,
                             "crop_size": 10, "image_mean": 0.25, "image_std": 0.125})";

TEST_F(Published, EachProcessorsOwnRulesApply) {
  ExpectTheCut(Beside(kFile, kClip), 0.25, 0.125);
  ExpectTheCut(Beside(kFile, R"({"image_processor_type": "ConvNextImageProcessor",
                                 "size": {"shortest_edge": 10}, "crop_pct": 0.75})"),
               0.5, 0.5);
  ExpectTheCut(
      Beside(kFile, R"({"image_processor_type": "DeiTImageProcessor", "do_normalize": false,
                                 "size": {"height": 13, "width": 33}, "crop_size": [10, 10]})"),
      0, 1);
  // Red comes last, and the top left is red.
  const Tensor flipped = Pixels(Beside(kFile, R"({"image_processor_type": "MobileViTImageProcessor",
                                                  "size": 10, "crop_size": 10})"),
                                "colour.png");
  EXPECT_EQ(flipped.DoubleAt(0), 0);
  EXPECT_EQ(flipped.DoubleAt(200), 1);
  const Graph detr = Beside(kFile, R"({"image_processor_type": "DetrImageProcessor", "do_pad": true,
                                       "size": {"shortest_edge": 16, "longest_edge": 18}})");
  EXPECT_EQ(Pixels(detr, "colour.png").shape(), Shape({1, 3, 12, 18}));
}

TEST_F(Published, TimmRoundsItsMarginsAsTorchvisionDoes) {
  const Graph graph = Beside("config.json", R"({"pretrained_cfg": {"input_size": [3, 10, 10],
      "crop_pct": 0.75, "mean": [0, 0, 0], "std": [1, 1, 1]}})");
  Graph expected = Beside(kFile, R"({"size": 10, "do_normalize": false})");
  // The margins of 1.5 and 11.5 become 2 and 12, so the cut lies one pixel on from Pillow's.
  EXPECT_NEAR(Pixels(graph, "noise-edges.png").DoubleAt(0),
              Pixels(expected, "noise-edges-bicubic.png").DoubleAt(11), 1.01 / 255);
}

TEST_F(Published, TimmsOlderFilesHaveTheirFieldsAtTheTop) {
  const Graph graph = Beside("config.json", R"({"architecture": "vit", "input_size": [3, 10, 10],
      "crop_pct": 0.9, "mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]})");
  const PublishedPictures published =
      graph.signature().preparation.published.value_or(PublishedPictures());
  EXPECT_EQ(published.framing.height, 11);
  EXPECT_THAT(published.scaling.mean, ::testing::Each(::testing::DoubleNear(127.5, 1e-9)));
}

TEST_F(Published, ItLastsThroughSavingAndTraining) {
  Graph graph = Beside(kFile, kClip, "3,10,10");
  const auto save_and_load = [&] {
    graph.metadata = MetadataToSave(graph);
    graph.EditSignature() = {};
    TakeSignatureFromMetadata(graph);
  };
  save_and_load();
  for (const char* name : {"pets/a/1.png", "pets/b/1.png"})
    Write(name, ContentsOf(kPictures + std::string("grey.png")));
  Open(graph, {folder_.Path("pets")});
  EXPECT_THAT(summary_, HasSubstr("from the file: preprocessor_config.json"));
  save_and_load();
  Write("model/preprocessor_config.json", R"({"size": 10})");
  ReadPublishedPictures(folder_.Path("model"), graph);
  ExpectTheCut(graph, 0.25, 0.125);
  Open(graph, {folder_.Path("pets")}, {.scaling = "unit"});
  ExpectTheCut(graph, 0, 1);
}

TEST_F(Published, PythonsWordsForNumbersAndAByteOrderMarkDoNoHarm) {
  const std::string config = absl::StrCat(
      "\xEF\xBB\xBF", R"({"range": [-Infinity, Infinity], "a \" NaN": NaN,)", &kClip[1]);
  ExpectTheCut(Beside(kFile, config), 0.25, 0.125);
}

TEST_F(Published, AFileThatIsTooDeepOrTooLargeIsNotFollowed) {
  Graph graph = Beside(kFile, absl::StrCat(R"({"size":)", std::string(200'000, '['),
                                           std::string(200'000, ']'), "}"));
  ExpectRefusal(Guarded([&] { Pixels(graph, "grey.png"); }), {kFile, "limit of 64"});
  std::filesystem::resize_file(folder_.Path("model/") + kFile, (64 << 20) + 1);
  graph.EditSignature() = {};
  ReadPublishedPictures(folder_.Path("model"), graph);
  ExpectRefusal(Guarded([&] { Pixels(graph, "grey.png"); }), {kFile, "limit of 67108864"});
}

TEST_F(Published, WhatCannotBeFollowedIsRefusedOnlyForPictures) {
  for (const char* config :
       {R"({"size": 10, "do_thumbnail": true})", R"({"size": "large"})", "{"}) {
    const Graph graph = Beside(kFile, config);
    ExpectRefusal(Guarded([&] { Pixels(graph, "grey.png"); }), {kFile, "--scaling"});
  }
  EXPECT_FALSE(Beside(kFile, R"({"sampling_rate": 16000})").signature().preparation.published);
}

}  // namespace
}  // namespace flatgrad::runtime
