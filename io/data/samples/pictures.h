// Files and folders of pictures as a model's input. Internal; bad data is refused (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "graph/preparation.h"
#include "io/data/pictures/picture.h"
#include "io/data/samples/sources.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// So many bytes of a dataset's pictures are kept decoded. The others are decoded for each batch.
inline constexpr int64_t kMaxKeptPictureBytes = int64_t{512} << 20;

struct PictureFile {
  std::string path;
  InputFile bytes;
  std::string label;  // The folder that it is under, in the one that was named; or "".
  bool has_16_bits = false;
};

// The files among `sources`, and the pictures under the folders. Other files only get a warning, as
// do those in no class's folder if they are to be `labelled`. A class whose pictures are all in
// other formats is refused.
std::vector<PictureFile> ListPictures(absl::Span<const Source> sources, bool labelled,
                                      Warnings& warnings);

// When it is upright.
PictureSize SizeOfPicture(const PictureFile& file);

// The mean and deviation of pictures from all over `files`.
LevelScaling MeasureLevels(absl::Span<const PictureFile> files, const PictureInput& input);

// With `kept_bytes`, every picture is decoded now, so that a bad one is refused before any work.
std::shared_ptr<const Samples> PictureSamples(std::vector<PictureFile> files, PictureInput input,
                                              std::optional<int64_t> kept_bytes);

}  // namespace flatgrad::runtime
