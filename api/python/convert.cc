#include "api/python/convert.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "absl/strings/match.h"
#include "api/cpp/boundary.h"
#include "api/cpp/dlpack.h"
#include "api/options/table.h"
#include "api/python/gpu_array.h"

namespace flatgrad::python {
namespace {

nb::object Helper(const char* name) {
  return nb::module_::import_("flatgrad._arguments").attr(name);
}

[[noreturn]] void Raise(nb::handle type, absl::string_view message) {
  PyErr_SetObject(type.ptr(), FromText(message).ptr());
  throw nb::python_error();
}

// Whether nanobind may take it as it is. It trusts a buffer to have strides, which those of ctypes
// lack, and knows nothing of a subclass's meaning.
bool IsPlainNumPy(nb::handle object) {
  return absl::string_view(Py_TYPE(object.ptr())->tp_name) == "numpy.ndarray";
}

// Nothing unless the object is a dense and aligned array on the CPU or a CUDA device.
template <typename NdArray>
std::optional<Array> ShareAs(nb::handle object, const std::string& name, bool holds_bfloat16) {
  const auto owner = std::make_shared<NdArray>();
  NdArray& array = *owner;
  if (!nb::try_cast(object, array, /*convert=*/false) || !array.is_valid()) return std::nullopt;
  const DLTensor tensor{.device = {kDLCPU, 0},
                        .ndim = static_cast<int>(array.ndim()),
                        .dtype = std::bit_cast<DLDataType>(array.dtype()),
                        .shape = const_cast<int64_t*>(array.shape_ptr()),
                        .strides = const_cast<int64_t*>(array.stride_ptr())};
  try {
    ArrayType type = api::TypeOf(tensor);
    if (holds_bfloat16) type.dtype = ElementType::kBFloat16;
    const bool aligned = reinterpret_cast<uintptr_t>(array.data()) % array.itemsize() == 0;
    if (!aligned || !api::IsDense(tensor)) return std::nullopt;
    const int place = array.device_type();
    if (place != kDLCPU && place != kDLCUDAHost && place != kDLCUDA) return std::nullopt;
    return Array(type.dtype, std::move(type.shape), array.data(), array.nbytes(), owner)
        .At({.gpu = place == kDLCUDA ? array.device_id() : -1});
  } catch (const Refusal& refusal) {
    Raise(PyExc_ValueError, Within("array " + Quoted(name), refusal.status).message());
  }
}

std::optional<Array> Share(nb::handle object, const std::string& name, bool writable,
                           bool holds_bfloat16 = false) {
  return writable ? ShareAs<nb::ndarray<>>(object, name, holds_bfloat16)
                  : ShareAs<nb::ndarray<nb::ro>>(object, name, holds_bfloat16);
}

bool IsText(nb::handle object) {
  return nb::isinstance<nb::str>(object) || nb::isinstance<nb::bytes>(object);
}

bool TakesGlobs(const std::string& name) {
  const api::OptionRow* row = api::FindOption(name, api::kTrainer);
  return row != nullptr && row->field.kind == api::Field::kByGlob;
}

Option ToOption(const std::string& name, nb::handle value) {
  if (nb::isinstance<Cancellation>(value)) return nb::cast<Cancellation>(value);
  if (nb::isinstance<DataFrame>(value)) return nb::cast<const DataFrame&>(value);
  if (nb::isinstance<nb::dict>(value) && TakesGlobs(name)) {
    return ToTexts(nb::cast<nb::list>(Call(Helper("by_glob"), FromText(name), value)));
  }
  if (nb::isinstance<nb::dict>(value)) return ToArrays(value, /*writable=*/name == "into");
  using Plain = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>,
                             std::vector<double>, std::vector<std::string>>;
  Plain plain;
  if (!nb::try_cast(value, plain, /*convert=*/false)) {
    const nb::object simple = Call(Helper("plain_option"), value);
    if (nb::isinstance<nb::dict>(simple)) return ToOption(name, simple);
    if (IsText(simple)) return ToText(simple);
    if (nb::list items; nb::try_cast(simple, items) && !items.empty() &&
                        std::all_of(items.begin(), items.end(), IsText)) {
      return ToTexts(items);
    }
    if (!nb::try_cast(simple, plain, /*convert=*/false)) {
      Raise(PyExc_TypeError,
            absl::StrCat("option ", Quoted(name), " cannot be ", nb::repr(value).c_str(), "."));
    }
  }
  return std::visit([](auto& held) { return Option(std::move(held)); }, plain);
}

PyObject* ExceptionFor(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kDataLoss:
      return PyExc_ValueError;
    case absl::StatusCode::kNotFound:
      return PyExc_FileNotFoundError;
    case absl::StatusCode::kPermissionDenied:
      return PyExc_PermissionError;
    case absl::StatusCode::kResourceExhausted:
      return PyExc_MemoryError;
    case absl::StatusCode::kUnimplemented:
      return PyExc_NotImplementedError;
    default:
      return PyExc_RuntimeError;
  }
}

template <typename Framework, typename... Traits, typename Data>
nb::object Export(const Array& array, Data* data, nb::handle owner) {
  const absl::InlinedVector<size_t, 4> shape(array.shape().begin(), array.shape().end());
  return nb::cast(nb::ndarray<Framework, Traits...>(
      data, shape.size(), shape.data(), owner, nullptr,
      std::bit_cast<nb::dlpack::dtype>(api::ToDLPack(array.dtype())),
      array.on_gpu() ? kDLCUDA : kDLCPU, std::max(array.location().gpu, 0)));
}

template <typename Framework>
nb::object Export(const Array& array, nb::handle owner) {
  return array.mutable_data() != nullptr ? Export<Framework>(array, array.mutable_data(), owner)
                                         : Export<Framework, nb::ro>(array, array.data(), owner);
}

}  // namespace

Array ToArray(nb::handle object, const std::string& name, bool writable) {
  std::optional<Array> array;
  if (IsPlainNumPy(object)) array = Share(object, name, writable);
  if (nb::isinstance<GpuArray>(object)) return nb::cast<const GpuArray&>(object).array;
  if (!array) {
    const nb::object plain = Call(Helper("plain_array"), object, FromText(name), writable);
    array = Share(plain[0], name, writable, nb::cast<bool>(plain[1]));
    if (array && nb::cast<bool>(plain[2])) {
      const int gpu = array->location().gpu;
      array = std::move(*array).At({gpu, StreamOfGpu(gpu)});
    }
  }
  if (array) return *std::move(array);
  Raise(PyExc_TypeError,
        absl::StrCat(
            Quoted(name), " must be ", writable ? "a writable, C-contiguous" : "an",
            " array of numbers on the CPU, or a C-contiguous one on an NVIDIA GPU, which this ",
            nb::cast<std::string>(Call(Helper("kind_of"), object)), " is not."));
}

Array FromCapsule(nb::handle capsule) {
  std::optional<Array> array = Share(capsule, "tensor", /*writable=*/false);
  if (!array || array->on_gpu()) Raise(PyExc_TypeError, "a tensor must be dense, and on the CPU.");
  return *std::move(array);
}

Arrays ToArrays(nb::handle mapping, bool writable) {
  if (!nb::isinstance<nb::dict>(mapping))
    return ToArrays(Call(Helper("named_arrays"), mapping), writable);
  Arrays arrays;
  for (const auto [key, value] : nb::borrow<nb::dict>(mapping)) {
    std::string name;
    if (!nb::try_cast(key, name)) Raise(PyExc_TypeError, "arrays go by names, which are strings.");
    Array array = ToArray(value, name, writable);
    arrays.emplace(std::move(name), std::move(array));
  }
  return arrays;
}

Options ToOptions(const nb::dict& options) {
  Options converted;
  for (const auto [key, value] : options) {
    const auto name = nb::cast<std::string>(key);
    if (!value.is_none()) converted.emplace(name, ToOption(name, value));
  }
  return converted;
}

std::string ToText(nb::handle text) {
  if (nb::bytes bytes; nb::try_cast(text, bytes)) return {bytes.c_str(), bytes.size()};
  std::string converted;
  if (nb::try_cast(text, converted)) return converted;
  Raise(PyExc_TypeError, absl::StrCat(nb::repr(text).c_str(), " is not valid text."));
}

std::vector<std::string> ToTexts(const nb::list& texts) {
  std::vector<std::string> converted;
  for (const nb::handle text : texts) converted.push_back(ToText(text));
  return converted;
}

ElementType ToElementType(const std::string& name) {
  const std::optional<DType> dtype = DTypeNamed(name);
  if (!dtype) Raise(PyExc_ValueError, absl::StrCat("flatgrad has no dtype ", Quoted(name), "."));
  return api::ToElementType(*dtype);
}

nb::object FromArray(Array array) {
  return array.on_gpu() ? nb::cast(GpuArray{std::move(array)}) : Exported(std::move(array));
}

nb::object Exported(Array array) {
  auto* kept = new Array(std::move(array));
  const nb::capsule owner(kept, [](void* held) noexcept { delete static_cast<Array*>(held); });
  return kept->dtype() == ElementType::kBFloat16 || kept->on_gpu()
             ? Export<nb::array_api>(*kept, owner)
             : Export<nb::numpy>(*kept, owner);
}

nb::dict FromArrays(Arrays arrays) {
  nb::dict converted;
  for (auto& [name, array] : arrays) converted[FromText(name)] = FromArray(std::move(array));
  return converted;
}

nb::dict FromAttributes(const Options& attributes) {
  nb::dict converted;
  for (const auto& [name, option] : attributes) {
    converted[FromText(name)] = std::visit(
        []<typename T>(const T& value) -> nb::object {
          if constexpr (std::is_same_v<T, Arrays> || std::is_same_v<T, Cancellation> ||
                        std::is_same_v<T, DataFrame> || std::is_same_v<T, Batches>) {
            return nb::none();  // No attribute is one.
          } else {
            return nb::cast(value);
          }
        },
        option.value());
  }
  return converted;
}

nb::str FromText(absl::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::str FromPath(absl::string_view path) {
  PyObject* decoded = PyUnicode_DecodeFSDefaultAndSize(path.data(), std::ssize(path));
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

void Warn(absl::Span<const std::string> warnings) {
  for (const std::string& warning : warnings) {
    Call(nb::module_::import_("warnings").attr("warn"), FromText(warning),
         nb::handle(PyExc_UserWarning), /*stacklevel=*/2);
  }
}

nb::str FromElementType(ElementType type) { return FromText(NameOf(api::ToDType(type))); }

void RaiseIfError(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsCancelled(status)) Raise(Helper("CancelledError"), status.message());
  if (absl::StartsWith(status.message(), api::kUnknownOption)) {
    Raise(Helper("UnknownKeywordError"), status.message());
  }
  Raise(ExceptionFor(status.code()), status.message());
}

}  // namespace flatgrad::python
