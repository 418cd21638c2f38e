#include "api/cpp/boundary.h"

#include <cxxabi.h>

#include <cfenv>

#include "absl/cleanup/cleanup.h"
#include "api/cpp/messages.h"
#include "api/options/reader.h"
#include "base/about.h"
#include "graph/mirror.h"
#include "io/files/raw_tensor.h"

namespace flatgrad::api {

static_assert(ToElementType(kBool) == ElementType::kBool &&
              ToElementType(kUInt64) == ElementType::kUInt64 &&
              ToElementType(kFloat64) == ElementType::kFloat64);

void RefusingExceptions(absl::FunctionRef<void()> work) {
  try {
    work();
  } catch (const Refusal&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
#ifdef __GLIBCXX__
  } catch (const abi::__forced_unwind&) {
    throw;  // The thread is being ended, as Python ends its daemons. Catching this aborts.
#endif
  } catch (const std::exception& error) {
    RefuseWith(absl::StatusCode::kUnknown, error.what());
  } catch (...) {
    RefuseWith(absl::StatusCode::kUnknown, "an exception of an unknown type was thrown");
  }
}

absl::Status EntryStatus(absl::FunctionRef<void()> work) {
  const auto in_default_mode = [&] {
    // Plans are kept, so a host's flush-to-zero would outlast itself in their folded constants.
    femode_t mode;
    fegetmode(&mode);
    fesetmode(FE_DFL_MODE);
    const absl::Cleanup restore = [&] { fesetmode(&mode); };
    RefusingExceptions(work);
  };
  absl::Status status = GuardedStatus([&] { runtime::WithDefaultThreads(in_default_mode); });
  // An unknown error is in the words of the caller's own code.
  if (status.ok() || absl::IsUnknown(status)) return status;
  return Guarded([&] { RefuseWith(status.code(), InOptionWords(status.message())); });
}

DType ToDType(ElementType type) {
  const int number = static_cast<int>(type);
  if (number >= kDTypeCount) Refuse(number, " is no element type.");
  return static_cast<DType>(type);
}

const Device& GpuNumber(int index) {
  return *BackendFor(DeviceChoice{true, index}, runtime::Precision::kFull).device();
}

Tensor BorrowedBuffer(const Array& array, absl::string_view noun, absl::string_view name) {
  return Locating(
      [&] { return absl::StrCat(noun, " ", Quoted(name)); },
      [&] {
        TensorType type{ToDType(array.dtype()), array.shape()};
        CheckShape(type.shape);
        const auto needed = static_cast<size_t>(type.bytes());
        if (needed > 0 && array.data() == nullptr) Refuse("its data is a null pointer.");
        if (array.bytes() < needed) {
          Refuse(ToString(type), " needs ", needed, " bytes, but its buffer holds ", array.bytes(),
                 ".");
        }
        if (needed > 0 && reinterpret_cast<uintptr_t>(array.data()) % SizeOf(type.dtype) != 0) {
          Refuse("its address is no multiple of ", SizeOf(type.dtype), ", as that of ",
                 NameOf(type.dtype), " must be.");
        }
        if (!array.on_gpu()) return Tensor::Borrow(std::move(type), array.data(), nullptr);
        const Device& device = GpuNumber(array.location().gpu);
        device.WaitFor(array.location().stream);
        auto* elements = static_cast<std::byte*>(const_cast<void*>(array.data()));
        return Tensor::Mirrored(
            std::move(type),
            std::make_shared<Mirror>(
                device, std::shared_ptr<std::byte>(std::shared_ptr<void>(), elements), needed,
                /*has_contents=*/true));
      });
}

Tensor Borrowed(const Array& array, absl::string_view noun, absl::string_view name) {
  Tensor tensor = BorrowedBuffer(array, noun, name);
  if (tensor.dtype() != kBool || array.on_gpu()) return tensor;
  return TensorFromBytes(tensor.type(), {BytesOf(tensor)});
}

NamedTensors Borrowed(const Arrays& arrays, absl::string_view noun) {
  NamedTensors tensors;
  for (const auto& [name, array] : arrays) tensors[name] = Borrowed(array, noun, name);
  return tensors;
}

Array WritableArray(Tensor tensor) {
  const auto owner = std::make_shared<Tensor>(std::move(tensor));
  const Device* device = owner->device();
  void* elements = device == nullptr ? owner->mutable_data()
                                     : const_cast<std::byte*>(owner->mirror()->OnDevice());
  Array array(ToElementType(owner->dtype()), owner->shape(), elements,
              static_cast<size_t>(owner->bytes()), owner);
  if (device == nullptr) return array;
  device->NoteLending();
  return std::move(array).At({.gpu = device->index()});
}

Arrays ReadOnlyArrays(const NamedTensors& tensors) {
  Arrays arrays;
  for (const auto& [name, tensor] : tensors) {
    arrays[name] = {ToElementType(tensor.dtype()), tensor.shape(), tensor.data<void>(),
                    static_cast<size_t>(tensor.bytes()), std::make_shared<Tensor>(tensor)};
  }
  return arrays;
}

Attrs ToAttrs(const Options& attributes) {
  Attrs attrs;
  for (const auto& [name, option] : attributes) {
    std::optional<Attr> attr = ToAttr(option);
    Require(attr.has_value(), "attribute ", Quoted(name),
            " must be a bool, a number, a string or a list. An array goes in as an input.");
    attrs.Set(name, *std::move(attr));
  }
  return attrs;
}

Option ToOption(const Attr& attr, AttrType type) {
  switch (type) {
    case AttrType::kBool:
      return attr.AsBool();
    case AttrType::kInt:
      return attr.AsInt();
    case AttrType::kFloat:
      return attr.AsFloat();
    case AttrType::kString:
      return attr.AsString();
    case AttrType::kFloats:
      return attr.AsFloats();
    case AttrType::kStrings:
      return attr.AsStrings();
    case AttrType::kInts:
      break;
  }
  const Ints ints = attr.AsInts();
  return std::vector<int64_t>(ints.begin(), ints.end());
}

}  // namespace flatgrad::api

absl::StatusOr<flatgrad::Array> flatgrad::CopyArray(const Array& array, absl::string_view device) {
  return api::Entry([&] {
    const Device* to =
        api::BackendFor(api::DeviceChoice::Named(device), runtime::Precision::kFull).device();
    const Tensor copy = api::Borrowed(array, "the array for", device).Clone();
    return api::WritableArray(to == nullptr ? copy : copy.On(*to));
  });
}
