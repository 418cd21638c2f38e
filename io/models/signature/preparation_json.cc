#include "io/models/signature/parts.h"

namespace flatgrad::signature_json {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kResizings[] = {"stretch", "cover", "none"};

Json JsonOf(const Feature& feature) {
  if (!feature.words.empty()) {
    return {{"column", feature.column}, {"words", feature.words}, {"one_hot", feature.one_hot}};
  }
  Json json = {
      {"column", feature.column}, {"mean", feature.mean}, {"deviation", feature.deviation}};
  if (!feature.unit.empty()) json["unit"] = feature.unit;
  return json;
}

Json JsonOf(const TensorType& type) {
  return {{"dtype", std::string(NameOf(type.dtype))},
          {"shape", std::vector<int64_t>(type.shape.begin(), type.shape.end())}};
}

TensorType TypeIn(const Json& json) {
  const std::optional<DType> dtype = DTypeNamed(json.at("dtype").get<std::string>());
  RequireSound(dtype.has_value(), "a dtype is unknown");
  const auto sizes = json.at("shape").get<std::vector<int64_t>>();
  CheckShape(sizes);
  return {dtype.value_or(kFloat32), {sizes.begin(), sizes.end()}};
}

ColumnInput ColumnsIn(const Json& json) {
  ColumnInput input{.sample = TypeIn(json), .basis = BasisIn(json)};
  int64_t width = 0;
  for (const Json& item : json.at("features")) {
    input.features.push_back({item.at("column"), item.value("mean", 0.0),
                              item.value("deviation", 1.0), item.value("words", Words()),
                              item.value("one_hot", false), item.value("unit", "")});
    RequireSound(input.features.back().width() > 0, "a one-hot column has no words");
    width += input.features.back().width();
  }
  RequireSound(width > 0 && width == input.sample.size(),
               "an input's columns do not fill its shape");
  return input;
}

// The fields that a PictureInput and PublishedPictures share.
template <typename Pictures>
Json PixelsJson(const Pictures& pictures) {
  const Framing& framing = pictures.framing;
  return {{"height", pictures.height},
          {"width", pictures.width},
          {"mean", pictures.scaling.mean},
          {"deviation", pictures.scaling.deviation},
          {"blue_first", pictures.blue_first},
          {"filter", kFilterNames[static_cast<int>(framing.filter)]},
          {"resizing", kResizings[static_cast<int>(framing.resizing)]},
          {"resized_height", framing.height},
          {"resized_width", framing.width},
          {"margin_to_even", framing.margin_to_even}};
}

int64_t SideIn(const Json& json, const char* field) {
  const int64_t side = json.value(field, int64_t{0});
  RequireSound(side >= 0 && side <= kMaxPicturePixels, "a picture's size is impossible");
  return side;
}

template <typename Pictures>
void ReadPixels(const Json& json, Pictures& pictures) {
  pictures.height = SideIn(json, "height");
  pictures.width = SideIn(json, "width");
  pictures.scaling = {json.at("mean"), json.at("deviation")};
  pictures.blue_first = json.value("blue_first", false);
  pictures.framing = {EnumNamed<Filter>(json.value("filter", "bilinear"), kFilterNames),
                      EnumNamed<Resizing>(json.value("resizing", "stretch"), kResizings),
                      SideIn(json, "resized_height"), SideIn(json, "resized_width"),
                      json.value("margin_to_even", false)};
  const int64_t channels = pictures.scaling.channels();
  RequireSound((channels == 1 || channels == 3) &&
                   std::ssize(pictures.scaling.deviation) == channels &&
                   (pictures.height == 0) == (pictures.width == 0),
               "its picture does not fit its input");
}

PictureInput PictureIn(const Json& json) {
  const TensorType type = TypeIn(json);
  PictureInput input{.name = json.at("input"),
                     .shape = type.shape,
                     .channels_last = json.at("channels_last"),
                     .dtype = type.dtype,
                     .basis = BasisIn(json)};
  ReadPixels(json, input);
  const int64_t pixels = input.height * input.width;
  RequireSound(pixels > 0 && pixels <= kMaxPicturePixels &&
                   pixels * input.scaling.channels() == type.size() &&
                   (type.dtype == kFloat32 || type.dtype == kUInt8 || type.dtype == kUInt16),
               "its picture does not fit its input");
  return input;
}

PublishedPictures PublishedIn(const Json& json) {
  PublishedPictures published{.longest_side = SideIn(json, "longest_side"),
                              .obstacle = json.value("obstacle", ""),
                              .basis = BasisIn(json)};
  if (published.obstacle.empty()) ReadPixels(json, published);
  return published;
}

Json JsonOf(const PublishedPictures& published) {
  if (!published.obstacle.empty()) return {{"obstacle", published.obstacle}};
  Json json = PixelsJson(published);
  json["longest_side"] = published.longest_side;
  return json;
}

}  // namespace

Preparation PreparationIn(const Json& json) {
  Preparation preparation;
  const Json columns = json.value("columns", Json::object());
  for (const auto& [name, input] : columns.items()) preparation.columns[name] = ColumnsIn(input);
  if (json.contains("picture")) preparation.picture = PictureIn(json["picture"]);
  if (json.contains("published")) preparation.published = PublishedIn(json["published"]);
  preparation.header = json.value("header", Words());
  preparation.labels = json.value("labels", "");
  preparation.prediction = json.value("prediction", "");
  preparation.gives_probabilities = json.value("gives_probabilities", false);
  return preparation;
}

void Write(const Preparation& preparation, Json& json) {
  if (const auto& published = preparation.published) {
    json["published"] = WithBasis(JsonOf(*published), published->basis);
  }
  if (preparation.empty()) return;
  json.update({{"columns", Json::object()},
               {"header", preparation.header},
               {"labels", preparation.labels},
               {"prediction", preparation.prediction},
               {"gives_probabilities", preparation.gives_probabilities}});
  for (const auto& [name, input] : preparation.columns) {
    Json& item = json["columns"][name] = WithBasis(JsonOf(input.sample), input.basis);
    for (const Feature& feature : input.features) item["features"].push_back(JsonOf(feature));
  }
  if (const auto& picture = preparation.picture) {
    Json& item = json["picture"] = WithBasis(PixelsJson(*picture), picture->basis);
    item.update(JsonOf(TensorType{picture->dtype, picture->shape}));
    item.update({{"input", picture->name}, {"channels_last", picture->channels_last}});
  }
}

}  // namespace flatgrad::signature_json
