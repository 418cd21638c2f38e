// Fields of JSON, and its text. bounded_json.h parses it. Internal.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace flatgrad {

using Json = nlohmann::json;

// Null if `object` lacks that field, or is no object.
const Json& FieldOf(const Json& object, const char* name);

// On one line, unless there is an `indent`. Bytes that are not UTF-8, as users' names may hold,
// become U+FFFD. It takes nlohmann::ordered_json too.
std::string JsonText(const auto& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace flatgrad
