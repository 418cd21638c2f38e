#include "io/data/task/picture_input.h"

#include <cmath>

#include "io/data/pictures/picture.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kUsualSide = 224;

bool IsChannelCount(int64_t size) { return size == 1 || size == 3; }

// Sets the shape, the size and the layout, and returns the count of channels, or 0 if none fits.
int64_t FitShape(const PictureSize& open, PictureInput& input) {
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
  const size_t rows = has_channels && !input.channels_last ? 1 : 0;
  if (shape[rows] == kAnySize) shape[rows] = open.height;
  if (shape[rows + 1] == kAnySize) shape[rows + 1] = open.width;
  input.height = shape[rows];
  input.width = shape[rows + 1];
  return has_channels ? shape[input.channels_last ? 2 : 0] : 1;
}

// With levels as they are, or from -128 on for int8. `open` is the size where the slot leaves that
// open.
PictureInput Laid(const Slot& slot, const PictureSize& open) {
  PictureInput input{.name = slot.name,
                     .shape = slot.shape.value_or(Shape(3, kAnySize)),
                     .dtype = slot.takes_floats()   ? kFloat32
                              : slot.dtype == kInt8 ? kInt8
                                                    : kUInt8};
  const int64_t channels = FitShape(open, input);
  CheckShape(IsChannelCount(channels) ? input.shape : Shape());
  const int64_t pixels = input.height * input.width;
  Require(IsChannelCount(channels) && pixels > 0 && pixels <= kMaxPicturePixels, "input ",
          Quoted(slot.name), " takes ", ToString(slot.shape.value_or(input.shape)),
          " for each sample, which is no picture of 1 or 3 channels.");
  input.scaling = {std::vector(channels, input.dtype == kInt8 ? 128.0 : 0.0),
                   std::vector(channels, 1.0)};
  return input;
}

// The size that a publisher who does not cut pictures gives to one of the size `own`.
PictureSize InProportion(const PictureSize& own, const PublishedPictures& published) {
  if (published.framing.resizing == Resizing::kNone) return own;
  const PictureSize size = Covering(own, published.framing.height, published.framing.width);
  const int64_t limit = published.longest_side;
  if (limit == 0 || std::max(size.height, size.width) <= limit) return size;
  const auto [shorter, longer] = std::minmax<double>({1.0 * own.height, 1.0 * own.width});
  const double exact = static_cast<double>(limit) * shorter / longer;
  const int64_t least = std::max<int64_t>(std::llrint(exact), 1);
  const auto most = static_cast<int64_t>(exact * longer / shorter);
  return own.width < own.height ? PictureSize{most, least} : PictureSize{least, most};
}

// Takes over what was settled for a size that may be another, and keeps the same part of a picture.
template <typename Settled>
void Follow(const Settled& settled, PictureInput& input) {
  input.framing = {.filter = settled.framing.filter};
  if (settled.height > 0) {
    input.framing = settled.framing;
    input.framing.height = settled.framing.height * input.height / settled.height;
    input.framing.width = settled.framing.width * input.width / settled.width;
  }
  input.blue_first = settled.blue_first;
  input.basis = settled.basis;
  // A publisher's scaling gives real numbers, and a stored one whatever the input takes.
  if (input.dtype != kFloat32 && !std::is_same_v<Settled, PictureInput>) return;
  for (int64_t channel = 0; channel < input.scaling.channels(); ++channel) {
    const int64_t from = channel % settled.scaling.channels();
    input.scaling.mean[channel] = settled.scaling.mean[from];
    input.scaling.deviation[channel] = settled.scaling.deviation[from];
  }
}

// A model that subtracts 0.485 and divides by 0.229 was made for levels from 0 to 1.
void LeaveToTheModel(const Stated<OwnScaling>& own, PictureInput& input) {
  const bool has_scaling = own.value.centre != 0 || own.value.spread != 1;
  if (has_scaling && std::abs(own.value.centre) <= 1 && std::abs(own.value.spread) <= 1) {
    std::ranges::fill(input.scaling.deviation, 255);
  }
  input.basis = own.basis;
}

class Chooser {
 public:
  Chooser(const Slot& slot, const Preparation& preparation, const DataOptions& options,
          absl::Span<const PictureFile> files, Warnings& warnings)
      : slot_(slot), options_(options), files_(files), warnings_(warnings) {
    if (preparation.picture && preparation.picture->name == slot.name) {
      stored_ = &*preparation.picture;
    } else if (preparation.published) {
      published_ = &*preparation.published;
    }
  }

  PictureInput Layout() const { return Laid(slot_, OpenSize()); }

  PictureInput Choose(bool learns) const {
    PictureInput input = Layout();
    if (input.dtype == kUInt8) ChooseDepth(input);
    if (stored_ != nullptr) {
      Follow(*stored_, input);
    } else if (FollowsPublished(input.scaling.channels())) {
      Follow(*published_, input);
    } else if (input.dtype != kFloat32) {
      input.basis = {Authority::kFile, "it takes whole numbers"};
    } else if (slot_.scales_itself) {
      LeaveToTheModel(*slot_.scales_itself, input);
    } else if (options_.scaling.empty()) {
      Guess(learns, input);
    }
    const bool repeats_stored = stored_ != nullptr && options_.scaling == stored_->scaling.Name();
    if (!options_.scaling.empty() && !repeats_stored) ScaleAsAsked(learns, input);
    return input;
  }

 private:
  PictureSize OpenSize() const {
    if (options_.picture_size > 0) return {options_.picture_size, options_.picture_size};
    if (stored_ != nullptr) return {stored_->height, stored_->width};
    const bool is_open = !slot_.shape || slot_.width() == 0;
    if (published_ == nullptr || !published_->obstacle.empty()) return {kUsualSide, kUsualSide};
    if (published_->height > 0) return {published_->height, published_->width};
    if (files_.empty() || !is_open) return {kUsualSide, kUsualSide};
    const PictureSize size = InProportion(SizeOfPicture(files_[0]), *published_);
    if (files_.size() > 1) {
      warnings_.push_back(absl::StrCat(published_->basis.evidence,
                                       " gives each picture its own size, but a batch has one. All "
                                       "get that of the first, ",
                                       size.width, " by ", size.height, "."));
    }
    return size;
  }

  bool FollowsPublished(int64_t channels) const {
    if (published_ == nullptr) return false;
    if (!published_->obstacle.empty()) {
      Require(!options_.scaling.empty(), "the ", published_->basis.evidence,
              " beside the model says how to prepare pictures, but ", published_->obstacle,
              ". To stretch them to the model's size instead, name their --scaling.");
      return false;
    }
    // What tells the colours apart is not meant for a grey input.
    const auto is_even = [](const std::vector<double>& each) {
      return each.front() == each.back();
    };
    return channels == 3 || (is_even(published_->scaling.mean) &&
                             is_even(published_->scaling.deviation) && !published_->blue_first);
  }

  // Of an input that takes whole numbers.
  void ChooseDepth(PictureInput& input) const {
    const auto deep = std::ranges::find_if(files_, &PictureFile::has_16_bits);
    const bool has_room = slot_.dtype == kUInt16 || SizeOf(slot_.dtype.value_or(kUInt8)) > 2;
    if (has_room && deep != files_.end()) input.dtype = kUInt16;
    if (stored_ != nullptr) input.dtype = stored_->dtype;
    if (input.dtype != kUInt8 || deep == files_.end()) return;
    warnings_.push_back(absl::StrCat(deep->path, ": its 16 bits are rounded to the 8 that input ",
                                     Quoted(slot_.name), " takes."));
  }

  void Guess(bool learns, PictureInput& input) const {
    const int64_t channels = input.scaling.channels();
    input.scaling = LevelScaling::Named(channels == 3 ? "imagenet" : "unit", channels).value();
    input.basis = {Authority::kGuess, channels == 3 ? "usual for colour" : "usual for grey"};
    if (!learns || channels == 3 || !std::ranges::all_of(files_, &PictureFile::has_16_bits)) return;
    // Instruments store 12 bits or fewer in 16, which would leave every number near 0.
    constexpr double kTopOf12Bits = 4095.0 / 257;
    const LevelScaling measured = Measure(input);
    if (measured.mean[0] > kTopOf12Bits) return;
    input.scaling = measured;
    input.basis.evidence = "the pictures use little of their 16 bits";
  }

  void ScaleAsAsked(bool learns, PictureInput& input) const {
    const std::string& name = options_.scaling;
    Require(input.dtype == kFloat32 || name == "none", "input ", Quoted(slot_.name),
            " takes whole numbers, which cannot be scaled.");
    Require(learns || name != "standard", "only training can find a standard scaling.");
    const std::optional<LevelScaling> scaling =
        name == "standard" ? Measure(input) : LevelScaling::Named(name, input.scaling.channels());
    Require(scaling || name != "imagenet", "ImageNet's scaling is for colour, but ",
            Quoted(slot_.name), " is grey.");
    if (!scaling) Refuse("no scaling is named ", Quoted(name), ".");
    input.scaling = input.dtype == kFloat32 ? *scaling : Layout().scaling;
    input.basis = {Authority::kUser};
  }

  LevelScaling Measure(const PictureInput& input) const {
    const std::vector<bool> held_out = options_.split.HeldOut(std::ssize(files_));
    std::vector<PictureFile> kept;
    for (size_t sample = 0; sample < files_.size(); ++sample) {
      if (!held_out[sample]) kept.push_back(files_[sample]);
    }
    return MeasureLevels(kept, input);
  }

  const Slot& slot_;
  const DataOptions& options_;
  const absl::Span<const PictureFile> files_;
  Warnings& warnings_;
  const PictureInput* stored_ = nullptr;
  const PublishedPictures* published_ = nullptr;  // Only if nothing is stored.
};

}  // namespace

Shape PictureShapeFor(const Slot& slot, const Preparation& preparation,
                      const DataOptions& options) {
  Warnings none;  // They are all about pictures.
  return Chooser(slot, preparation, options, {}, none).Layout().shape;
}

PictureInput PictureInputFor(const Slot& slot, const Preparation& preparation,
                             const DataOptions& options, absl::Span<const PictureFile> files,
                             bool learns, Warnings& warnings) {
  return Chooser(slot, preparation, options, files, warnings).Choose(learns);
}

}  // namespace flatgrad::runtime
