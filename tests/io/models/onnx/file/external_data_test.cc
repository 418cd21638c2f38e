// External data whose extent or place the model states only in part.
#include <filesystem>

#include "tests/io/models/onnx/models.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;

// A Hugging Face cache whose repositories share their blobs.
class OnnxSharedBlobs : public ::testing::Test {
 protected:
  OnnxSharedBlobs() {
    for (const char* path : {"blobs/ab", "secrets/ab", "ours/blobs", "ours/snapshots/main"}) {
      fs::create_directories(cache_.Path(path));
    }
    cache_.Write("blobs/.huggingface-shared-blobs", "1\n");
    cache_.Write("blobs/ab/hash", BytesOfFloats({1, 2, 3, 4}));
    cache_.Write("secrets/ab/hash", BytesOfFloats({5, 6, 7, 8}));
    fs::create_symlink("../../blobs/ab/hash", cache_.Path("ours/blobs/shared"));
    fs::create_symlink("../../secrets/ab/hash", cache_.Path("ours/blobs/stray"));
  }

  absl::StatusOr<Graph> LoadLinkTo(const std::string& target) const {
    fs::remove(cache_.Path("ours/snapshots/main/w"));
    fs::create_symlink(target, cache_.Path("ours/snapshots/main/w"));
    onnx::ModelProto model = NewModel();
    MakeExternal(AddTensor(model, "w", {2}), {{"location", "w"}, {"offset", "4"}});
    return LoadGraph(cache_.Write("ours/snapshots/main/m.onnx", model.SerializeAsString()));
  }

  ScratchFolder cache_;
};

TEST_F(OnnxSharedBlobs, AreReadForAsManyBytesAsTheShapeNeeds) {
  EXPECT_THAT(ValuesOf(ValueOrFail(LoadLinkTo("../../blobs/shared")), "w"), ElementsAre(2, 3));
}

TEST_F(OnnxSharedBlobs, AreReachedOnlyThroughTheRepositorysOwnLinks) {
  for (const char* target : {"../../blobs/stray", "../../../blobs/ab/hash"}) {
    ExpectRefusal(LoadLinkTo(target).status(), {"outside the model's folder"});
  }
}

}  // namespace
}  // namespace flatgrad
