#include "api/cpp/c_types.h"

#include <algorithm>
#include <array>
#include <deque>

#include "api/cpp/boundary.h"
#include "api/cpp/custom_ops.h"
#include "api/cpp/dlpack.h"
#include "base/about.h"
#include "io/files/shared_library.h"

namespace flatgrad::api {
namespace {

constexpr size_t kMaxPluginOps = 10'000;
// The struct's first version ends with this field.
constexpr size_t kLeastOpBytes = offsetof(flatgrad_op, user_data) + sizeof(void*);

template <typename T>
absl::Span<const T> ListOf(const flatgrad_option& option) {
  Require(option.integer >= 0, "its length is ", option.integer, ".");
  if (option.integer > 0) NonNull(option.pointer, "its list");
  return {static_cast<const T*>(option.pointer), static_cast<size_t>(option.integer)};
}

Batches BatchesOf(const flatgrad_batches& given) {
  NonNull(given.at, "its function");
  const auto at = [given](int64_t epoch, int64_t index) {
    const flatgrad_array* batch = nullptr;
    if (const char* message = given.at(epoch, index, &batch, given.user_data)) {
      RefuseWith(absl::StatusCode::kUnknown, message);
    }
    return FromC(batch);
  };
  return {at, given.count};
}

Option ValueOf(const flatgrad_option& option) {
  switch (option.kind) {
    case FLATGRAD_KIND_BOOL:
      return option.integer != 0;
    case FLATGRAD_KIND_INT:
      return option.integer;
    case FLATGRAD_KIND_FLOAT:
      return option.number;
    case FLATGRAD_KIND_STRING:
      return static_cast<const char*>(NonNull(option.pointer, "its string"));
    case FLATGRAD_KIND_INTS:
      return std::vector(ListOf<int64_t>(option).begin(), ListOf<int64_t>(option).end());
    case FLATGRAD_KIND_FLOATS:
      return std::vector(ListOf<double>(option).begin(), ListOf<double>(option).end());
    case FLATGRAD_KIND_STRINGS: {
      std::vector<std::string> texts;
      for (const char* text : ListOf<const char*>(option)) {
        texts.emplace_back(NonNull(text, "one of its strings"));
      }
      return texts;
    }
    case FLATGRAD_KIND_ARRAYS:
      return FromC(static_cast<const flatgrad_array*>(option.pointer));
    case FLATGRAD_KIND_COLUMNS:
      return FromC(static_cast<const flatgrad_column*>(option.pointer));
    case FLATGRAD_KIND_CANCELLATION:
      return Cancellation(
          *static_cast<const flatgrad_cancellation*>(NonNull(option.pointer, "its handle")));
    case FLATGRAD_KIND_BATCHES:
      return BatchesOf(
          *static_cast<const flatgrad_batches*>(NonNull(option.pointer, "its struct")));
    default:
      Refuse("its kind is ", option.kind, ", which is no FLATGRAD_KIND.");
  }
}

// An op's attributes as its C functions see them. It points into the options.
class AttributeList {
 public:
  AttributeList(const Options& attributes, absl::Span<const std::string> order) {
    for (const std::string& name : order) {
      list_.push_back(Describe(attributes.at(name)));
      list_.back().name = name.c_str();
    }
    list_.push_back({});
  }

  const flatgrad_option* get() const { return list_.data(); }

 private:
  flatgrad_option Describe(const Option& option) {
    if (const auto* flag = option.get<bool>()) return FLATGRAD_BOOL("", *flag);
    if (const auto* integer = option.get<int64_t>()) return FLATGRAD_INT("", *integer);
    if (const auto* number = option.get<double>()) return FLATGRAD_FLOAT("", *number);
    if (const auto* text = option.get<std::string>()) return FLATGRAD_STRING("", text->c_str());
    if (const auto* list = option.get<std::vector<int64_t>>()) {
      return FLATGRAD_INTS("", list->data(), std::ssize(*list));
    }
    if (const auto* list = option.get<std::vector<double>>()) {
      return FLATGRAD_FLOATS("", list->data(), std::ssize(*list));
    }
    std::vector<const char*>& texts = texts_.emplace_back();
    for (const std::string& text : *option.get<std::vector<std::string>>()) {
      texts.push_back(text.c_str());
    }
    return FLATGRAD_STRINGS("", static_cast<const void*>(texts.data()), std::ssize(texts));
  }

  absl::InlinedVector<flatgrad_option, 4> list_;
  std::vector<std::vector<const char*>> texts_;  // Moving one keeps its elements in place.
};

// One of an op's C functions.
struct Callback {
  using Tensors = absl::InlinedVector<DLTensor, 4>;

  absl::Status Call(const Tensors& inputs, Tensors& outputs, const Options& attributes) const {
    const AttributeList list(attributes, attribute_names);
    const flatgrad_op_call call{user_data, inputs.data(), outputs.data(), list.get()};
    const char* message = function(&call);
    return message == nullptr ? absl::OkStatus() : absl::InvalidArgumentError(message);
  }

  // As a kernel.
  absl::Status operator()(const OpCall& call) const {
    Tensors inputs;
    Tensors outputs;
    for (const Array& input : call.inputs) inputs.push_back(ToDLPack(input));
    for (const Array& output : call.outputs) outputs.push_back(ToDLPack(output));
    return Call(inputs, outputs, call.attributes);
  }

  // As CustomOp::infer.
  absl::Status operator()(absl::Span<const ArrayType> input_types, const Options& attributes,
                          absl::Span<ArrayType> output_types) const {
    std::deque<std::array<int64_t, kMaxRank>> shapes;
    const auto describe = [&](absl::Span<const ArrayType> types) {
      Tensors tensors;
      for (const ArrayType& type : types) {
        std::ranges::copy(type.shape, shapes.emplace_back().begin());
        tensors.push_back({.device = {kDLCPU, 0},
                           .ndim = static_cast<int>(type.shape.size()),
                           .dtype = ToDLPack(type.dtype),
                           .shape = shapes.back().data()});
      }
      return tensors;
    };
    Tensors outputs = describe(output_types);
    OrRefuse(Call(describe(input_types), outputs, attributes));
    std::ranges::transform(outputs, output_types.begin(), TypeOf);
    return absl::OkStatus();
  }

  flatgrad_op_function function;
  void* user_data;
  std::vector<std::string> attribute_names;
  std::shared_ptr<const void> owner;
};

}  // namespace

Arrays FromC(const flatgrad_array* list) {
  Arrays arrays;
  for (; list != nullptr && list->name != nullptr; ++list) {
    Array array =
        Locating([&] { return "array " + Quoted(list->name); },
                 [&] { return FromDLPack(*NonNull(list->tensor, "its tensor"), list->bytes); });
    if (!arrays.emplace(list->name, std::move(array)).second) {
      Refuse("array ", Quoted(list->name), " is given twice.");
    }
  }
  return arrays;
}

DataFrame FromC(const flatgrad_column* list) {
  DataFrame frame;
  for (; list != nullptr && list->name != nullptr; ++list) {
    Require((list->numbers == nullptr) != (list->texts == nullptr), "column ", Quoted(list->name),
            " must have either numbers or texts.");
    if (list->numbers != nullptr) {
      frame.AddNumbers(list->name, {absl::MakeSpan(list->numbers, list->rows),
                                    {static_cast<int64_t>(list->rows)}});
      continue;
    }
    std::vector<std::string> texts(list->rows);
    for (size_t row = 0; row < list->rows; ++row) {
      if (list->texts[row] != nullptr) texts[row] = list->texts[row];
    }
    frame.AddTexts(list->name, std::move(texts));
  }
  return frame;
}

Options FromC(const flatgrad_option* list) {
  Options options;
  for (; list != nullptr && list->name != nullptr; ++list) {
    Locating(
        [&] { return "option " + Quoted(list->name); },
        [&] { Require(options.emplace(list->name, ValueOf(*list)).second, "it is given twice."); });
  }
  return options;
}

CustomOp FromC(const flatgrad_op& op, std::shared_ptr<const void> owner) {
  Require(op.struct_size >= kLeastOpBytes && op.struct_size <= sizeof op,
          "a custom op's struct_size is ", op.struct_size, ", but sizeof(flatgrad_op) is ",
          sizeof op, " in flatgrad " FLATGRAD_VERSION ".");
  CustomOp custom{.name = NonNull(op.name, "a custom op's name"),
                  .inputs = op.inputs,
                  .outputs = op.outputs,
                  .float64 = op.float64 != 0,
                  .attributes = FromC(op.attributes)};
  Callback callback{nullptr, op.user_data, {}, std::move(owner)};
  for (size_t index = 0; index < custom.attributes.size(); ++index) {
    callback.attribute_names.emplace_back(op.attributes[index].name);
  }
  const auto bind = [&](auto& target, flatgrad_op_function function) {
    callback.function = function;
    if (function != nullptr) target = callback;
  };
  bind(custom.infer, op.infer);
  bind(custom.forward, op.forward);
  bind(custom.backward, op.backward);
  return custom;
}

std::vector<CustomOp> LoadPlugin(const std::string& path) {
  std::vector<CustomOp> ops;
  const absl::Status status = Entry([&] {
    const std::shared_ptr<void> library = OpenSharedLibrary(path);
    const auto op_at =
        reinterpret_cast<decltype(&flatgrad_plugin_op)>(FindSymbol(library, "flatgrad_plugin_op"));
    Require(op_at != nullptr, "it is no plugin, since it does not export flatgrad_plugin_op.");
    while (const flatgrad_op* op = op_at(ops.size())) {
      Require(ops.size() < kMaxPluginOps, "flatgrad_plugin_op must give NULL after its last op.");
      ops.push_back(FromC(*op, library));
    }
  });
  OrRefuse(Within(path, status));
  return ops;
}

}  // namespace flatgrad::api
