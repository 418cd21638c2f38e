// libFuzzer's mutators for the targets that read JSON. Few changes to its bytes leave it sound, so
// these change its values. Text that is no JSON is left to libFuzzer.
#include <random>

#include "io/files/bounded_json.h"
#include "tests/fuzz/changes.h"

namespace flatgrad::testing {
namespace {

using Json = nlohmann::json;

// Null if there is none.
Json Parsed(const std::string& text) {
  Json json = Guarded([&] { return ParseBoundedJson(text); }).value_or(Json());
  return json.is_structured() ? json : Json();
}

std::string Written(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

class JsonChanger {
 public:
  JsonChanger(Changes& changes, Json& root) : changes_(changes), root_(root) {}

  void Run() {
    Json& value = AnyValue();
    if (&value != &root_ && changes_.OneIn(12)) {
      const Json others[] = {
          nullptr,   true, -1, 1e300, "", Json::array(), Json::object(), Json::array({value}),
          AnyValue()};
      value = changes_.OneOf(others);
    } else if (value.is_boolean()) {
      value = value == false;
    } else if (value.is_number_integer() && !changes_.OneIn(8)) {
      value = changes_.Integer(value.get<int64_t>());
    } else if (value.is_number()) {
      value = changes_.Real(value.get<double>());
    } else if (value.is_structured()) {
      ChangeItems(value);
    } else {
      value = AnyWord(value.is_string() ? value.get<std::string>() : "");
    }
  }

 private:
  Json::iterator AnyItem(Json& list) {
    return std::next(list.begin(), static_cast<int64_t>(changes_.Below(list.size())));
  }

  // Each field of an object is as likely as the next, however much it holds.
  Json& AnyValue() {
    Json* value = &root_;
    while (value->is_structured() && !value->empty() && !changes_.OneIn(10)) {
      value = &*AnyItem(*value);
    }
    return *value;
  }

  // libFuzzer's changes bring in the words that the code compares with.
  std::string AnyWord(const std::string& old) {
    if (changes_.OneIn(2)) return changes_.Bytes(changes_.OneIn(2) ? old : "");
    for (int tries = 0; tries < 8; ++tries) {
      Json& other = AnyValue();
      if (other.is_string()) return other;
      if (other.is_object() && !other.empty()) return AnyItem(other).key();
    }
    return "";
  }

  void ChangeItems(Json& list) {
    if (!list.empty() && changes_.OneIn(2)) {
      list.erase(AnyItem(list));
      return;
    }
    const Json item = list.empty() || changes_.OneIn(4) ? AnyValue() : *AnyItem(list);
    if (list.is_array()) return list.push_back(item);
    const std::string key = AnyWord("");
    list[key] = item;
  }

  Changes& changes_;
  Json& root_;
};

std::string Changed(Changes& changes, const std::string& text) {
  Json root = Parsed(text);
  if (root.is_null()) return changes.Bytes(text);
  JsonChanger(changes, root).Run();
  return Written(root);
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  return Changes::Apply(data, size, max_size, seed, Changed);
}

// The result is `first`, with one field of `second` in its own place.
extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size,
                                            const uint8_t* second, size_t second_size,
                                            uint8_t* result, size_t max_size, unsigned seed) {
  std::mt19937 random(seed);
  Json root = Parsed({first, first + first_size});
  const Json other = Parsed({second, second + second_size});
  Json* to = &root;
  const Json* from = &other;
  while (to->is_object() && from->is_object() && !from->empty() &&
         (to == &root || random() % 4 != 0)) {
    const auto field = std::next(from->begin(), static_cast<int64_t>(random() % from->size()));
    to = &(*to)[field.key()];
    from = &*field;
  }
  if (to == &root) return 0;
  *to = *from;
  const std::string text = Written(root);
  if (text.size() > max_size) return 0;
  return text.copy(reinterpret_cast<char*>(result), max_size);
}

}  // namespace flatgrad::testing
