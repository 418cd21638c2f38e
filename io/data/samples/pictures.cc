#include "io/data/samples/pictures.h"

#include <array>
#include <cmath>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "base/joined.h"
#include "base/threads.h"
#include "base/wording.h"
#include "io/data/tables/cell.h"
#include "io/data/tables/moments.h"
#include "io/files/paths.h"
#include "io/files/raw_tensor.h"

namespace flatgrad::runtime {
namespace {

namespace fs = std::filesystem;

template <typename Work>
auto WithBytes(const PictureFile& file, const Work& work) {
  return About(file.path, [&] {
    const SharedBytes bytes = file.bytes.Read();
    RefuseStandIns(bytes.view);
    return work(bytes.view);
  });
}

Picture Decode(const PictureFile& file, const PictureInput& input) {
  return WithBytes(file, [&](absl::string_view bytes) {
    return ReadPicture(bytes, {input.height, input.width, input.scaling.channels()}, input.framing);
  });
}

// The stored levels that make one of 255.
template <typename Level>
constexpr int kStepsOf = std::numeric_limits<Level>::max() / 255;

// Of the picture's channels, the one that is the input's `channel`.
int64_t StoredChannel(const PictureInput& input, int64_t channel) {
  return input.blue_first ? input.scaling.channels() - 1 - channel : channel;
}

template <typename Level, typename T>
void Scale(const std::vector<Level>& levels, const PictureInput& input, T* sample) {
  const int64_t channels = input.scaling.channels();
  const int64_t pixels = input.height * input.width;
  const int64_t stride = input.channels_last ? channels : 1;
  for (int64_t channel = 0; channel < channels; ++channel) {
    const auto scaled = [&](int level) -> T {
      const double number = (1.0 * level / kStepsOf<Level> - input.scaling.mean[channel]) /
                            input.scaling.deviation[channel];
      if constexpr (std::is_integral_v<T>) {
        using Limits = std::numeric_limits<T>;
        return std::clamp<double>(std::round(number * std::max(kStepsOf<T>, 1)), Limits::min(),
                                  Limits::max());
      }
      return number;
    };
    std::array<T, 256> table;  // All that 8 bits need.
    for (int level = 0; level < 256; ++level) table[level] = scaled(level);
    const Level* from = levels.data() + StoredChannel(input, channel);
    T* to = sample + channel * (input.channels_last ? 1 : pixels);
    for (int64_t at = 0; at < pixels; ++at) {
      const int level = from[at * channels];
      to[at * stride] = level < 256 ? table[level] : scaled(level);
    }
  }
}

class Pictures : public Samples {
 public:
  Pictures(std::vector<PictureFile> files, PictureInput input)
      : Samples({input.dtype, Joined(Shape{std::ssize(files)}, input.shape)}),
        files_(std::move(files)),
        input_(std::move(input)) {}

  void DecodeAll(int64_t kept_bytes) {
    const int64_t depth = std::ranges::any_of(files_, &PictureFile::has_16_bits) ? 2 : 1;
    kept_.resize(std::min<size_t>(files_.size(), kept_bytes / depth / ElementCount(input_.shape)));
    std::vector<absl::Status> outcomes(files_.size());
    ForEachInParallel(files_.size(), [&](size_t index) {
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
    ForEachInParallel(samples.size(), [&](size_t row) {
      const size_t index = samples[row];
      const Picture decoded = index < kept_.size() ? Picture() : Decode(files_[index], input_);
      const Picture& picture = index < kept_.size() ? kept_[index] : decoded;
      std::byte* sample = rows + row * bytes;
      const auto scale = [&](const auto& levels) {
        if (input_.dtype == kUInt8)
          return Scale(levels, input_, reinterpret_cast<uint8_t*>(sample));
        if (input_.dtype == kInt8) return Scale(levels, input_, reinterpret_cast<int8_t*>(sample));
        if (input_.dtype == kUInt16)
          return Scale(levels, input_, reinterpret_cast<uint16_t*>(sample));
        Scale(levels, input_, reinterpret_cast<float*>(sample));
      };
      std::visit(scale, picture.levels);
    });
  }

 private:
  std::vector<PictureFile> files_;
  PictureInput input_;
  std::vector<Picture> kept_;  // The first ones.
};

void WarnOfNames(absl::string_view start, absl::Span<const std::string> names, Warnings& warnings) {
  if (!names.empty()) warnings.push_back(absl::StrCat(start, QuotedList(names, 4), "."));
}

// Other than the copies that file browsers and notebooks keep.
bool HoldsPictures(const fs::path& folder) {
  if (folder.filename() == ".thumbnails" || folder.filename() == ".ipynb_checkpoints") return false;
  return std::ranges::any_of(NamesInside(folder), IsNamedLikeAPicture);
}

// Of the folders directly inside `folder` that none of `files` is under.
void WarnOfOtherFolders(const std::string& folder, absl::Span<const PictureFile> files,
                        Warnings& warnings) {
  std::set<std::string> labels;
  for (const PictureFile& file : files) labels.insert(file.label);
  std::vector<std::string> empty;
  std::vector<std::string> hidden;  // As ".NET" is.
  for (const std::string& stored : NamesInside(folder)) {
    const fs::path path = fs::path(folder) / stored;
    const std::string name = Composed(stored);
    if (!IsFolder(path) || labels.contains(name)) continue;
    if (!IsHidden(name)) empty.push_back(name);
    if (absl::StartsWith(name, ".") && HoldsPictures(path)) hidden.push_back(name);
  }
  SortNaturally(empty);
  SortNaturally(hidden);
  WarnOfNames(folder + ": folders with no picture are no classes: ", empty, warnings);
  WarnOfNames(folder + ": hidden folders are no classes: ", hidden, warnings);
}

void ListFolder(const std::string& folder, bool labelled, std::vector<PictureFile>& files,
                Warnings& warnings) {
  const size_t before = files.size();
  std::vector<std::string> strays;
  std::vector<std::string> loose;
  std::map<std::string, std::string> foreign;  // By class, a picture that we cannot read.
  for (std::string& path : FilesUnder(folder)) {
    const fs::path inside = fs::path(path).lexically_relative(folder);
    const std::string label = inside.has_parent_path() ? Composed(inside.begin()->native()) : "";
    const InputFile bytes = About(path, [&] { return InputFile::Open(path); });
    const SharedBytes head = About(path, [&] { return bytes.Head(); });
    if (!LooksLikePicture(head.view)) {
      strays.push_back(inside);
      if (labelled && !label.empty() && IsNamedLikeAPicture(path)) foreign.emplace(label, inside);
    } else if (labelled && label.empty()) {
      loose.push_back(inside);
    } else {
      Require(!labelled || Folded(label) != "train" || inside.parent_path() == *inside.begin(),
              folder, ": its folders are parts of a data set, not classes. Name one, such as ",
              (fs::path(folder) / label).native(), ".");
      files.push_back({std::move(path), bytes, label, HasSixteenBits(head.view)});
    }
  }
  Require(files.size() > before || loose.empty(), folder,
          ": its pictures have no classes. Put them in one folder for each class.");
  Require(files.size() > before, folder, ": it holds no JPEG or PNG pictures, and no arrays",
          strays.empty() ? "" : ", but ", QuotedList(strays, 4), ".");
  for (size_t index = before; index < files.size(); ++index) foreign.erase(files[index].label);
  for (const auto& [label, example] : foreign) {
    Refuse(folder, ": class ", Quoted(label),
           " has no JPEG or PNG picture, but only others such as ", Quoted(example),
           ". Convert them, or move its folder away.");
  }
  if (labelled) WarnOfOtherFolders(folder, absl::MakeConstSpan(files).subspan(before), warnings);
  WarnOfNames(folder + ": skipped what is no JPEG or PNG picture: ", strays, warnings);
  WarnOfNames(folder + ": skipped what is in no class's folder: ", loose, warnings);
}

}  // namespace

std::vector<PictureFile> ListPictures(absl::Span<const Source> sources, bool labelled,
                                      Warnings& warnings) {
  std::vector<PictureFile> files;
  for (const Source& source : sources) {
    if (IsFolder(source.path)) {
      ListFolder(source.path, labelled, files, warnings);
    } else {
      Require(!labelled, source.path,
              ": a lone picture has no class. Name a folder that holds one ",
              "folder of pictures for each class.");
      const SharedBytes head = About(source.path, [&] { return source.bytes.Head(); });
      files.push_back({source.path, source.bytes, "", HasSixteenBits(head.view)});
    }
  }
  return files;
}

PictureSize SizeOfPicture(const PictureFile& file) { return WithBytes(file, UprightSize); }

LevelScaling MeasureLevels(absl::Span<const PictureFile> files, const PictureInput& input) {
  constexpr size_t kMostPictures = 1000;
  const size_t count = std::min(files.size(), kMostPictures);
  const int64_t channels = input.scaling.channels();
  std::vector<std::array<Moments, 3>> moments(count);
  ForEachInParallel(count, [&](size_t index) {
    const auto add = [&]<typename Level>(const std::vector<Level>& levels) {
      for (size_t at = 0; at < levels.size(); at += channels) {
        for (int64_t channel = 0; channel < channels; ++channel) {
          moments[index][channel].Add(levels[at + channel] * (1.0 / kStepsOf<Level>));
        }
      }
    };
    std::visit(add, Decode(files[index * files.size() / count], input).levels);
  });
  LevelScaling scaling;
  for (int64_t channel = 0; channel < channels; ++channel) {
    Moments all;
    for (const auto& each : moments) all.Add(each[StoredChannel(input, channel)]);
    // Pictures that hardly vary are not blown up past one of their own steps.
    const double step = files[0].has_16_bits ? 1.0 / kStepsOf<uint16_t> : 1;
    scaling.mean.push_back(all.mean());
    scaling.deviation.push_back(std::max(std::sqrt(all.variance()), step));
  }
  return scaling;
}

std::shared_ptr<const Samples> PictureSamples(std::vector<PictureFile> files, PictureInput input,
                                              std::optional<int64_t> kept_bytes) {
  const auto pictures = std::make_shared<Pictures>(std::move(files), std::move(input));
  if (kept_bytes) pictures->DecodeAll(*kept_bytes);
  return pictures;
}

}  // namespace flatgrad::runtime
