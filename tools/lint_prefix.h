// The library headers that most files include. `./dev lint` precompiles them once, since parsing
// them is most of what clang-tidy would spend on a file. It still walks them for each file, so only
// the tests get GoogleTest's.
#ifdef FLATGRAD_LINTS_TESTS
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#endif

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <optional>
#include <random>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
