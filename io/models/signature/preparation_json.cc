#include "graph/text_input.h"
#include "io/models/signature/parts.h"

namespace flatgrad::signature_json {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kResizings[] = {"stretch", "cover", "none"};
constexpr const char* kCellParts[] = {"value",       "absence",     "days",
                                      "year_sine",   "year_cosine", "week_sine",
                                      "week_cosine", "day_sine",    "day_cosine"};
constexpr const char* kDateOrders[] = {"unknown", "day_first", "month_first"};

Json JsonOf(const Feature& feature) {
  Json json = {{"column", feature.column}};
  if (feature.words.empty()) {
    json["mean"] = feature.mean;
    json["deviation"] = feature.deviation;
  } else {
    json["words"] = feature.words;
    json["one_hot"] = feature.one_hot;
  }
  if (!feature.unit.empty()) json["unit"] = feature.unit;
  if (feature.part != CellPart::kValue) json["part"] = kCellParts[static_cast<int>(feature.part)];
  if (feature.date_order != DateOrder::kUnknown) {
    json["date_order"] = kDateOrders[static_cast<int>(feature.date_order)];
  }
  if (feature.stand_in) json["stand_in"] = *feature.stand_in;
  return json;
}

Feature FeatureIn(const Json& json) {
  Feature feature{json.at("column"),
                  json.value("mean", 0.0),
                  json.value("deviation", 1.0),
                  json.value("words", Words()),
                  json.value("one_hot", false),
                  json.value("unit", ""),
                  EnumNamed<CellPart>(json.value("part", "value"), kCellParts),
                  EnumNamed<DateOrder>(json.value("date_order", "unknown"), kDateOrders)};
  if (json.contains("stand_in")) feature.stand_in = json["stand_in"].get<double>();
  RequireSound(feature.width() > 0, "a one-hot column has no words");
  return feature;
}

Json JsonOf(const TensorType& type) {
  return {{"dtype", std::string(NameOf(type.dtype))},
          {"shape", std::vector<int64_t>(type.shape.begin(), type.shape.end())}};
}

TensorType TypeIn(const Json& json) {
  const std::optional<DType> dtype = DTypeNamed(json.at("dtype").get<std::string>());
  RequireSound(dtype.has_value(), "a dtype is unknown");
  const Shape shape = IntsIn(json.at("shape"));
  CheckShape(shape);
  return {dtype.value_or(kFloat32), shape};
}

ColumnInput ColumnsIn(const Json& json) {
  ColumnInput input{.sample = TypeIn(json), .basis = BasisIn(json)};
  int64_t width = 0;
  for (const Json& item : json.at("features")) {
    input.features.push_back(FeatureIn(item));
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
  const int64_t side = IntIn(json.value(field, Json(0)));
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
                   (type.dtype == kFloat32 || type.dtype == kInt8 || type.dtype == kUInt8 ||
                    type.dtype == kUInt16),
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

constexpr std::pair<const char*, std::string TextInput::*> kTextNames[] = {
    {"tokens", &TextInput::tokens},       {"mask", &TextInput::mask},
    {"positions", &TextInput::positions}, {"segments", &TextInput::segments},
    {"has_past", &TextInput::has_past},   {"next_token", &TextInput::next_token}};
constexpr std::pair<const char*, int64_t TextInput::*> kTextNumbers[] = {
    {"longest", &TextInput::longest},
    {"first_position", &TextInput::first_position},
    {"pad_token", &TextInput::pad_token},
    {"position_axes", &TextInput::position_axes},
    {"cut_at", &TextInput::cut_at}};

Json JsonOf(const TextInput& text) {
  Json json = {{"stop_tokens", text.stop_tokens},
               {"columns", text.columns},
               {"chat_format", text.chat_format}};
  for (const auto& [field, name] : kTextNames) json[field] = text.*name;
  for (const auto& [field, number] : kTextNumbers) json[field] = text.*number;
  if (text.repetition_penalty != 1) json["repetition_penalty"] = text.repetition_penalty;
  for (const Cache& cache : text.caches) {
    json["caches"]
        .emplace_back(JsonOf(cache.empty))
        .update(
            {{"input", cache.input}, {"output", cache.output}, {"token_axis", cache.token_axis}});
  }
  return json;
}

Cache CacheIn(Json json) {
  const Ints sizes = IntsIn(json.at("shape"));
  std::ranges::replace(json["shape"], Json(kAnySize), Json(1));
  Cache cache{json.at("input"), json.at("output"), TypeIn(json), IntIn(json.at("token_axis"))};
  cache.empty.shape = sizes;
  RequireSound(cache.token_axis >= 0 && cache.token_axis < std::ssize(sizes) && sizes[0] == 1 &&
                   (cache.is_state() || sizes[cache.token_axis] == 0),
               "a cache is not empty");
  return cache;
}

TextInput TextIn(const Json& json) {
  TextInput text{.basis = BasisIn(json),
                 .columns = json.value("columns", Words()),
                 .chat_format = json.value("chat_format", Words())};
  for (const auto& [field, name] : kTextNames) text.*name = json.value(field, "");
  const auto checked = [](const Json& number) {
    RequireSound(IntIn(number) >= -1, "a token or a length is impossible");
    return IntIn(number);
  };
  for (const auto& [field, number] : kTextNumbers)
    text.*number = checked(json.value(field, Json(text.*number)));
  for (const Json& token : json.value("stop_tokens", Json()))
    text.stop_tokens.push_back(checked(token));
  for (const Json& cache : json.value("caches", Json())) text.caches.push_back(CacheIn(cache));
  text.repetition_penalty = json.value("repetition_penalty", 1.0);
  RequireSound(text.repetition_penalty > 0, "the repetition penalty is not above 0");
  RequireSound(text.columns.size() <= 2, "more than two columns are text");
  return text;
}

}  // namespace

Preparation PreparationIn(const Json& json) {
  Preparation preparation;
  const Json columns = json.value("columns", Json::object());
  for (const auto& [name, input] : columns.items()) preparation.columns[name] = ColumnsIn(input);
  if (json.contains("picture")) preparation.picture = PictureIn(json["picture"]);
  if (json.contains("published")) preparation.published = PublishedIn(json["published"]);
  if (json.contains("text")) preparation.text = std::make_shared<TextInput>(TextIn(json["text"]));
  preparation.header = json.value("header", Words());
  preparation.ids = json.value("ids", Words());
  preparation.labels = json.value("labels", "");
  preparation.prediction = json.value("prediction", "");
  preparation.gives_probabilities = json.value("gives_probabilities", false);
  return preparation;
}

void Write(const Preparation& preparation, Json& json) {
  if (const auto& published = preparation.published) {
    json["published"] = WithBasis(JsonOf(*published), published->basis);
  }
  if (const auto& text = preparation.text) json["text"] = WithBasis(JsonOf(*text), text->basis);
  if (preparation.empty()) return;
  json.update({{"columns", Json::object()},
               {"header", preparation.header},
               {"labels", preparation.labels},
               {"prediction", preparation.prediction},
               {"gives_probabilities", preparation.gives_probabilities}});
  if (!preparation.ids.empty()) json["ids"] = preparation.ids;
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
