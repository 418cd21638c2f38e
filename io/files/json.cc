#include "io/files/json.h"

namespace flatgrad {

const Json& FieldOf(const Json& object, const char* name) {
  static const Json kNull;
  const auto found = object.find(name);
  return found == object.end() ? kNull : *found;
}

}  // namespace flatgrad
