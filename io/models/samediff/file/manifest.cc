#include "io/models/samediff/file/manifest.h"

#include <optional>
#include <string>
#include <vector>

#include "io/files/raw_tensor.h"

namespace flatgrad::importers::samediff {
namespace {

// From the Java Object Serialization Specification, chapter 6.
constexpr uint64_t kStreamHeader = 0xACED0005;
constexpr uint64_t kFirstHandle = 0x7E0000;
constexpr uint64_t kHasWriteMethod = 1;
enum Tag : uint8_t {
  kNull = 0x70,
  kReference,
  kClass,
  kObject,
  kString,
  kBlock = 0x77,
  kEndOfBlocks,
};
constexpr int kMaxDepth = 16;

// Walks any stream of plain objects, and pairs each string with the two longs that follow it.
class ManifestReader {
 public:
  explicit ManifestReader(absl::string_view bytes) : bytes_(bytes) {}

  Manifest Read() && {
    Expect(Number(4) == kStreamHeader);
    Content(Number(1), 0);
    return std::move(manifest_);
  }

 private:
  // What a later part of the stream may refer back to: a class, or an object and its long.
  struct Handle {
    std::string field_types;
    bool writes_blocks = false;
    std::optional<size_t> superclass;
    std::optional<uint64_t> number;
  };

  void Expect(bool condition) const {
    if (!condition) RefuseDamaged("the manifest makes no sense at byte ", next_);
  }

  uint64_t Number(int size) { return BigEndianAt(bytes_, (next_ += size) - size, size); }

  absl::string_view Counted(int count_size) {
    const uint64_t size = Number(count_size);
    RequireBytes(bytes_, next_, size, "the manifest");
    return bytes_.substr((next_ += size) - size, size);
  }

  size_t NewHandle() {
    handles_.emplace_back();
    return handles_.size() - 1;
  }

  size_t Reference() {
    const uint64_t handle = Number(4) - kFirstHandle;
    Expect(handle < handles_.size());
    return handle;
  }

  std::optional<size_t> Class(int depth) {
    const uint64_t tag = Number(1);
    if (tag == kNull) return std::nullopt;
    if (tag == kReference) return Reference();
    Expect(tag == kClass && depth < kMaxDepth);
    Counted(2);  // Its name,
    Number(8);   // and its version.
    const size_t handle = NewHandle();
    Handle described;
    described.writes_blocks = (Number(1) & kHasWriteMethod) != 0;
    for (uint64_t fields = Number(2); fields > 0; --fields) {
      described.field_types.push_back(static_cast<char>(Number(1)));
      Counted(2);
      if (described.field_types.back() == 'L') Content(Number(1), depth + 1);
    }
    Expect(Number(1) == kEndOfBlocks);
    described.superclass = Class(depth + 1);
    handles_[handle] = std::move(described);
    return handle;
  }

  // An object holds the fields of its topmost class first.
  void Fields(std::optional<size_t> type, size_t object, int depth) {
    if (!type) return;
    Expect(depth < kMaxDepth);
    const Handle described = handles_[*type];
    Fields(described.superclass, object, depth + 1);
    for (const char field : described.field_types) {
      if (field == 'L') {
        Member(Number(1), depth + 1);
      } else if (field == 'J') {
        Found(*(handles_[object].number = Number(8)));
      } else {
        Expect(field == 'Z' || field == 'I' || field == 'F');
        Number(field == 'Z' ? 1 : 4);
      }
    }
    while (described.writes_blocks) {
      const uint64_t tag = Number(1);
      if (tag == kEndOfBlocks) break;
      Member(tag, depth + 1);
    }
  }

  // Returns the text, if it is a string.
  std::optional<absl::string_view> Content(uint64_t tag, int depth) {
    if (tag == kString) {
      NewHandle();
      return Counted(2);
    }
    if (tag == kObject) {
      const std::optional<size_t> type = Class(depth);
      Fields(type, NewHandle(), depth);
    } else if (tag == kReference) {
      if (const std::optional<uint64_t> number = handles_[Reference()].number) Found(*number);
    } else if (tag == kBlock) {
      Counted(1);
    } else {
      Expect(tag == kNull);
    }
    return std::nullopt;
  }

  void Member(uint64_t tag, int depth) {
    if (const std::optional<absl::string_view> text = Content(tag, depth)) {
      name_ = *text;
      numbers_.clear();
    }
  }

  void Found(uint64_t number) {
    numbers_.push_back(number);
    if (numbers_.size() == 2) manifest_[name_] = {numbers_[0], numbers_[1]};
  }

  absl::string_view bytes_;
  uint64_t next_ = 0;
  std::vector<Handle> handles_;
  absl::string_view name_;
  std::vector<uint64_t> numbers_;
  Manifest manifest_;
};

}  // namespace

Manifest ReadManifest(absl::string_view bytes) {
  return bytes.empty() ? Manifest() : ManifestReader(bytes).Read();
}

uint64_t BigEndianAt(absl::string_view bytes, uint64_t offset, int size) {
  RequireBytes(bytes, offset, size, "the shard");
  uint64_t value = 0;
  for (const char byte : bytes.substr(offset, size))
    value = value << 8 | static_cast<uint8_t>(byte);
  return value;
}

}  // namespace flatgrad::importers::samediff
