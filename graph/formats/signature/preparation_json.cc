#include "flatgrad/graph/formats/pictures/picture.h"
#include "flatgrad/graph/formats/signature/parts.h"

namespace flatgrad::signature_json {
namespace {

using Words = std::vector<std::string>;

Json JsonOf(const Feature& feature) {
  if (feature.words.empty()) {
    return {{"column", feature.column}, {"mean", feature.mean}, {"deviation", feature.deviation}};
  }
  return {{"column", feature.column}, {"words", feature.words}, {"one_hot", feature.one_hot}};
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
  ColumnInput input{TypeIn(json)};
  int64_t width = 0;
  for (const Json& item : json.at("features")) {
    input.features.push_back({item.at("column"), item.value("mean", 0.0),
                              item.value("deviation", 1.0), item.value("words", Words()),
                              item.value("one_hot", false)});
    RequireSound(input.features.back().width() > 0, "a one-hot column has no words");
    width += input.features.back().width();
  }
  RequireSound(width > 0 && width == input.sample.size(),
               "an input's columns do not fill its shape");
  return input;
}

PictureInput PictureIn(const Json& json) {
  const TensorType type = TypeIn(json);
  PictureInput input{json.at("input"),         type.shape, json.at("height"), json.at("width"),
                     json.at("channels_last"), type.dtype, json.at("mean"),   json.at("deviation")};
  const int64_t channels = std::ssize(input.mean);
  CheckShape({input.height, input.width, channels});
  const int64_t pixels = input.height * input.width;
  RequireSound((channels == 1 || channels == 3) && std::ssize(input.deviation) == channels &&
                   pixels > 0 && pixels <= kMaxPicturePixels && pixels * channels == type.size() &&
                   (type.dtype == kFloat32 || type.dtype == kUInt8),
               "its picture does not fit its input");
  return input;
}

}  // namespace

Preparation PreparationIn(const Json& json) {
  Preparation preparation;
  const Json columns = json.value("columns", Json::object());
  for (const auto& [name, input] : columns.items()) preparation.columns[name] = ColumnsIn(input);
  if (json.contains("picture")) preparation.picture = PictureIn(json["picture"]);
  preparation.header = json.value("header", Words());
  preparation.labels = json.value("labels", "");
  preparation.prediction = json.value("prediction", "");
  preparation.gives_probabilities = json.value("gives_probabilities", false);
  return preparation;
}

void Write(const Preparation& preparation, Json& json) {
  if (preparation.empty()) return;
  json.update({{"columns", Json::object()},
               {"header", preparation.header},
               {"labels", preparation.labels},
               {"prediction", preparation.prediction},
               {"gives_probabilities", preparation.gives_probabilities}});
  for (const auto& [name, input] : preparation.columns) {
    Json& item = json["columns"][name] = JsonOf(input.sample);
    for (const Feature& feature : input.features) item["features"].push_back(JsonOf(feature));
  }
  if (const auto& picture = preparation.picture) {
    json["picture"] = JsonOf(TensorType{picture->dtype, picture->shape});
    json["picture"].update({{"input", picture->name},
                            {"height", picture->height},
                            {"width", picture->width},
                            {"channels_last", picture->channels_last},
                            {"mean", picture->mean},
                            {"deviation", picture->deviation}});
  }
}

}  // namespace flatgrad::signature_json
