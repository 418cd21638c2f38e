#include "flatgrad/runtime/data/pictures.h"

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <array>
#include <cmath>
#include <filesystem>

#include "flatgrad/graph/formats/pictures/picture.h"
#include "flatgrad/graph/formats/raw_tensor.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/runtime/wording.h"

namespace flatgrad::runtime {
namespace {

namespace fs = std::filesystem;

// Isolated, so that a thread that waits here does not start the model's steps.
void InParallel(size_t count, absl::FunctionRef<void(size_t)> work) {
  tbb::this_task_arena::isolate([&] { tbb::parallel_for(size_t{0}, count, work); });
}

Picture Decode(const PictureFile& file, const PictureInput& input) {
  return About(file.path, [&] {
    const SharedBytes bytes = file.bytes.view.empty() ? MapFile(file.path) : file.bytes;
    RefuseStandIns(bytes.view);
    return ReadPicture(bytes.view, {input.height, input.width, std::ssize(input.mean)});
  });
}

TensorType BatchType(const PictureInput& input, int64_t count) {
  Shape shape = input.shape;
  shape.insert(shape.begin(), count);
  return {input.dtype, shape};
}

class Pictures : public Samples {
 public:
  Pictures(std::vector<PictureFile> files, PictureInput input)
      : Samples(BatchType(input, std::ssize(files))),
        files_(std::move(files)),
        input_(std::move(input)) {}

  void DecodeAll(int64_t kept_bytes) {
    kept_.resize(std::min<size_t>(files_.size(), kept_bytes / ElementCount(input_.shape)));
    std::vector<absl::Status> outcomes(files_.size());
    InParallel(files_.size(), [&](size_t index) {
      outcomes[index] = Guarded([&] {
        Picture picture = Decode(files_[index], input_);
        if (index < kept_.size()) kept_[index] = std::move(picture);
      });
    });
    std::vector<std::string> others;
    for (size_t index = 0; index < files_.size(); ++index) {
      if (!outcomes[index].ok()) others.push_back(files_[index].path);
    }
    if (others.empty()) return;
    others.erase(others.begin());
    const absl::Status& first = *std::ranges::find_if_not(outcomes, &absl::Status::ok);
    RefuseWith(first.code(),
               absl::StrCat(first.message(), " Replace or remove it",
                            others.empty() ? "" : ", and also ", QuotedList(others), "."));
  }

  void Read(IntSpan samples, std::byte* rows) const override {
    const int64_t bytes = ElementCount(input_.shape) * SizeOf(input_.dtype);
    InParallel(samples.size(), [&](size_t row) {
      const size_t index = samples[row];
      const Picture decoded = index < kept_.size() ? Picture() : Decode(files_[index], input_);
      const Picture& picture = index < kept_.size() ? kept_[index] : decoded;
      if (input_.dtype == kUInt8)
        return Scale(picture, reinterpret_cast<uint8_t*>(rows + row * bytes));
      Scale(picture, reinterpret_cast<float*>(rows + row * bytes));
    });
  }

 private:
  template <typename T>
  void Scale(const Picture& picture, T* sample) const {
    const int64_t channels = picture.size.channels;
    const int64_t pixels = input_.height * input_.width;
    const int64_t stride = input_.channels_last ? channels : 1;
    for (int64_t channel = 0; channel < channels; ++channel) {
      std::array<T, 256> scaled;
      for (int level = 0; level < 256; ++level) {
        scaled[level] = std::is_integral_v<T>
                            ? level
                            : (level - input_.mean[channel]) / input_.deviation[channel];
      }
      const uint8_t* from = picture.pixels.data() + channel;
      T* to = sample + channel * (input_.channels_last ? 1 : pixels);
      for (int64_t at = 0; at < pixels; ++at) to[at * stride] = scaled[from[at * channels]];
    }
  }

  std::vector<PictureFile> files_;
  PictureInput input_;
  std::vector<Picture> kept_;  // The first ones.
};

void ListFolder(const std::string& folder, bool labelled, std::vector<PictureFile>& files,
                Warnings* warnings) {
  const size_t before = files.size();
  std::vector<std::string> strays;
  std::vector<std::string> loose;
  for (std::string& path : FilesUnder(folder)) {
    const fs::path inside = fs::path(path).lexically_relative(folder);
    const std::string label = inside.has_parent_path() ? Composed(inside.begin()->native()) : "";
    if (!About(path, [&] { return LooksLikePicture(MapFile(path).view); })) {
      strays.push_back(inside);
    } else if (labelled && label.empty()) {
      loose.push_back(inside);
    } else {
      Require(!labelled || Folded(label) != "train" || inside.parent_path() == *inside.begin(),
              folder, ": its folders are parts of a data set, not classes. Name one, such as ",
              (fs::path(folder) / label).native(), ".");
      files.push_back({std::move(path), {}, label});
    }
  }
  Require(files.size() > before || loose.empty(), folder,
          ": its pictures have no classes. Put them in one folder for each class.");
  Require(files.size() > before, folder, ": it holds no JPEG or PNG pictures, and no arrays",
          strays.empty() ? "" : ", but ", QuotedList(strays, 4), ".");
  if (warnings == nullptr) return;
  if (!strays.empty()) {
    warnings->push_back(absl::StrCat(
        folder, ": skipped what is no JPEG or PNG picture: ", QuotedList(strays, 4), "."));
  }
  if (!loose.empty()) {
    warnings->push_back(absl::StrCat(
        folder, ": skipped what is in no class's folder: ", QuotedList(loose, 4), "."));
  }
}

bool IsChannelCount(int64_t size) { return size == 1 || size == 3; }

// Sets the shape, the size and the layout, and returns the count of channels, or 0 if none fits.
int64_t FitShape(int64_t open_side, PictureInput& input) {
  Shape& shape = input.shape;
  if (shape.size() == 1) {  // A square, flattened.
    for (const int64_t channels : {1, 3}) {
      input.height = input.width =
          std::lround(std::sqrt(std::max<int64_t>(shape[0], 0) / channels));
      if (input.height * input.width * channels == shape[0]) return channels;
    }
    return 0;
  }
  if (shape.size() != 2 && shape.size() != 3) return 0;
  const bool has_channels = shape.size() == 3;
  input.channels_last = has_channels && !IsChannelCount(shape[0]) && IsChannelCount(shape[2]);
  if (has_channels && !input.channels_last && shape[0] == kAnySize) shape[0] = 3;
  std::ranges::replace(shape, kAnySize, open_side);
  const size_t rows = has_channels && !input.channels_last ? 1 : 0;
  input.height = shape[rows];
  input.width = shape[rows + 1];
  return has_channels ? shape[input.channels_last ? 2 : 0] : 1;
}

}  // namespace

std::vector<PictureFile> ListPictures(absl::Span<const Source> sources, bool labelled,
                                      Warnings* warnings) {
  std::vector<PictureFile> files;
  for (const Source& source : sources) {
    std::error_code error;
    if (fs::is_directory(source.path, error)) {
      ListFolder(source.path, labelled, files, warnings);
    } else {
      Require(!labelled, source.path,
              ": a lone picture has no class. Name a folder that holds one ",
              "folder of pictures for each class.");
      files.push_back({source.path, source.bytes});
    }
  }
  return files;
}

PictureInput PictureInputFor(const Slot& slot, const DataOptions& options) {
  PictureInput input{.name = slot.name,
                     .shape = slot.shape.value_or(Shape(3, kAnySize)),
                     .dtype = slot.takes_floats() ? kFloat32 : kUInt8};
  Require(options.picture_size > 0, "the picture size must be at least 1.");
  const int64_t channels = FitShape(options.picture_size, input);
  CheckShape(IsChannelCount(channels) ? input.shape : Shape());
  const int64_t pixels = input.height * input.width;
  Require(IsChannelCount(channels) && pixels > 0 && pixels <= kMaxPicturePixels, "input ",
          Quoted(slot.name), " takes ", ToString(slot.shape.value_or(input.shape)),
          " for each sample, which is no picture of 1 or 3 channels.");
  std::string scaling = options.scaling;
  if (scaling.empty())
    scaling = input.dtype == kUInt8 ? "none" : channels == 3 ? "imagenet" : "unit";
  Require(input.dtype != kUInt8 || scaling == "none", "input ", Quoted(slot.name),
          " takes whole numbers, which cannot be scaled.");
  if (scaling == "imagenet") {
    Require(channels == 3, "ImageNet's scaling is for colour, but ", Quoted(slot.name),
            " is grey.");
    input.mean = {0.485 * 255, 0.456 * 255, 0.406 * 255};
    input.deviation = {0.229 * 255, 0.224 * 255, 0.225 * 255};
    return input;
  }
  Require(scaling == "none" || scaling == "unit" || scaling == "signed" || scaling == "standard",
          "no scaling is named ", Quoted(scaling), ".");
  input.mean.assign(channels, scaling == "signed" ? 127.5 : 0);
  input.deviation.assign(channels, scaling == "signed" ? 127.5 : scaling == "unit" ? 255 : 1);
  return input;
}

void Standardize(absl::Span<const PictureFile> files, PictureInput& input) {
  constexpr size_t kMostPictures = 1000;
  const size_t count = std::min(files.size(), kMostPictures);
  const size_t channels = input.mean.size();
  std::vector<std::array<int64_t, 3>> sums(count);
  std::vector<std::array<int64_t, 3>> squares(count);
  InParallel(count, [&](size_t index) {
    const Picture picture = Decode(files[index * files.size() / count], input);
    for (size_t at = 0; at < picture.pixels.size(); ++at) {
      const int64_t level = picture.pixels[at];
      sums[index][at % channels] += level;
      squares[index][at % channels] += level * level;
    }
  });
  const auto pixels = static_cast<double>(count * input.height * input.width);
  for (size_t channel = 0; channel < channels; ++channel) {
    double mean = 0;
    double square = 0;
    for (size_t index = 0; index < count; ++index) {
      mean += static_cast<double>(sums[index][channel]) / pixels;
      square += static_cast<double>(squares[index][channel]) / pixels;
    }
    input.mean[channel] = mean;
    input.deviation[channel] = std::sqrt(std::max(square - mean * mean, 1.0));
  }
}

std::shared_ptr<const Samples> PictureSamples(std::vector<PictureFile> files, PictureInput input,
                                              std::optional<int64_t> kept_bytes) {
  const auto pictures = std::make_shared<Pictures>(std::move(files), std::move(input));
  if (kept_bytes) pictures->DecodeAll(*kept_bytes);
  return pictures;
}

}  // namespace flatgrad::runtime
