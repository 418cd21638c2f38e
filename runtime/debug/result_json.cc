// The result as JSON, alone or inside the report's page.
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"
#include "runtime/debug/check.h"
#include "runtime/debug/picture.h"
#include "runtime/debug/report_page.h"

namespace flatgrad {
namespace debug {
namespace {

using Json = nlohmann::ordered_json;

// JSON has no NaN or infinity, so those are strings.
Json NumberOf(double number) { return std::isfinite(number) ? Json(number) : Json(Shown(number)); }

std::string Dump(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void AddOrigin(const Origin& origin, Json& json) {
  if (!origin.source.empty()) json["source"] = origin.source;
  if (!origin.module.empty()) json["module"] = origin.module;
  if (!origin.code.empty()) json["code"] = origin.code;
}

Json JsonOf(const Finding& finding, bool for_page) {
  Json json = {{"node", finding.node}, {"op", finding.op}, {"kind", finding.kind}};
  AddOrigin(finding.origin, json);
  if (!finding.pass.empty()) json["pass"] = finding.pass;
  if (finding.input) json["input"] = *finding.input;
  if (finding.element)
    json["element"] = std::vector(finding.element->begin(), finding.element->end());
  if (finding.got) json["got"] = NumberOf(*finding.got);
  if (finding.expected) json["expected"] = NumberOf(*finding.expected);
  if (!finding.pattern.empty()) json["pattern"] = finding.pattern;
  if (!finding.values.empty()) json["values"] = finding.values;
  if (!finding.path.empty()) json["path"] = finding.path;
  for (const Finding::Caller& caller : finding.within) {
    Json frame = {{"node", caller.node}, {"op", caller.op}, {"function", caller.function}};
    AddOrigin(caller.origin, frame);
    if (caller.iteration) json["iteration"] = frame["iteration"] = *caller.iteration;
    json["within"].push_back(std::move(frame));
  }
  json["message"] = finding.message;
  if (for_page) json["site"] = finding.picture_node;
  return json;
}

Json JsonOf(const CheckResult& result, bool for_page) {
  Json json = {{"faults", Json::array()}, {"warnings", Json::array()}};
  for (const Finding& fault : result.faults) json["faults"].push_back(JsonOf(fault, for_page));
  for (const Finding& warning : result.warnings)
    json["warnings"].push_back(JsonOf(warning, for_page));
  json["verdicts"] = {{"right", result.verdicts.right},
                      {"wrong", result.verdicts.wrong},
                      {"at_kink", result.verdicts.at_kink},
                      {"cannot_tell", result.verdicts.cannot_tell}};
  return json;
}

// The page is large, so its numbers are short and its records are lists.
Json JsonOf(const Summary& summary) {
  return {Shown(summary.least), Shown(summary.most), Shown(summary.norm), summary.zeros,
          summary.non_finite};
}

Json JsonOf(absl::Span<const Picture::Array> arrays) {
  constexpr const char* kVerdicts[] = {"right", "cannot tell", "at a kink", "wrong"};
  Json list = Json::array();
  for (const Picture::Array& array : arrays) {
    list.push_back({array.name, ToString(array.type), JsonOf(array.values),
                    array.gradient ? JsonOf(*array.gradient) : Json(),
                    array.verdict ? kVerdicts[static_cast<int>(*array.verdict)] : ""});
  }
  return list;
}

void AddPicture(const Picture& picture, Json& json) {
  // A model's layers repeat a few long lines, so a box has their places among the texts.
  absl::flat_hash_map<std::string, size_t> places;
  const auto place_of = [&](const std::string& text) {
    const auto [place, is_new] = places.try_emplace(text, places.size());
    if (is_new) json["texts"].push_back(text);
    return place->second;
  };
  for (const Picture::Box& box : picture.boxes) {
    const Origin origin = box.origin ? *box.origin : Origin();
    json["boxes"].push_back({box.site, box.name, box.op, box.attrs, box.runs, box.sources,
                             JsonOf(box.operands), JsonOf(box.results),
                             box.gradient ? Json(*box.gradient) : Json(), place_of(origin.module),
                             place_of(origin.source), place_of(origin.code)});
  }
  for (const Picture::Level& level : picture.levels) {
    json["levels"].push_back({level.gradient, level.box});
  }
}

}  // namespace
}  // namespace debug

std::string CheckResult::Json() const { return debug::Dump(debug::JsonOf(*this, false), 1) + "\n"; }

std::string CheckResult::Html(absl::string_view title) const {
  debug::Json json = debug::JsonOf(*this, true);
  json["title"] = std::string(title);
  json["boxes"] = json["levels"] = debug::Json::array();
  if (picture) debug::AddPicture(*picture, json);
  // Without a "<", no name can end the element that holds the data.
  const std::string data = absl::StrReplaceAll(debug::Dump(json, -1), {{"<", "\\u003c"}});
  return absl::StrCat(debug::kPageStart, data, debug::kPageEnd);
}

}  // namespace flatgrad
