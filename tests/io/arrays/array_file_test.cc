#include "io/arrays/array_file.h"

#include "io/files/raw_tensor.h"
#include "tests/fuzz/seeds.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

using namespace std::string_literals;

// Written by data/make_arrays.py.
std::string Fixture(const std::string& name) { return "tests/io/fixtures/" + name; }

Tensor Counting(DType dtype) { return Tensor::FromInts({dtype, {2, 3, 4}}, Iota(24)); }

absl::StatusOr<NamedTensors> ReadAll(const std::string& bytes) {
  auto arrays = ReadArrays(SharedBytes::Own(bytes), [](absl::string_view) { return true; });
  if (arrays.ok()) testing::KeepSeed("numpy", bytes, absl::StrCat(bytes.size()));
  return arrays;
}

absl::StatusOr<NamedTensors> LoadOddity(absl::string_view wanted) {
  return LoadArrayFile(Fixture("oddities.npz"),
                       [&](absl::string_view name) { return name == wanted; });
}

std::string Safetensors(const std::string& header, const std::string& elements) {
  return absl::StrCat(BytesOfScalar(uint64_t{header.size()}), header, elements);
}

TEST(LoadArrayFile, ReadsEveryDTypeAsNumPyAndSafetensorsWriteIt) {
  for (const char* file : {"dtypes.npz", "dtypes.safetensors"}) {
    const NamedTensors arrays = ValueOrFail(LoadArrayFile(Fixture(file)));
    EXPECT_EQ(arrays.size(), 12);
    for (const auto& [name, tensor] : arrays) {
      EXPECT_TRUE(tensor.Identical(Counting(DTypeNamed(name).value()))) << file << " " << name;
    }
  }
}

TEST(LoadArrayFile, GivesTheSameArrayForAnyByteOrderMemoryOrderAndVersion) {
  const NamedTensors arrays = ValueOrFail(LoadArrayFile(Fixture("layouts.npz")));
  EXPECT_EQ(arrays.size(), 4);
  EXPECT_TRUE(arrays.contains("version 3, entrée/输出:0"));
  for (const auto& [name, tensor] : arrays) {
    EXPECT_TRUE(tensor.Identical(Counting(kFloat32))) << name;
  }
}

TEST(LoadArrayFile, GivesANamelessArrayWhateverTheFilterSays) {
  for (const char* file : {"plain.npy", "two-members.idx.gz"}) {
    const auto arrays = LoadArrayFile(Fixture(file), [](absl::string_view) { return false; });
    EXPECT_TRUE(ValueOrFail(arrays).at("").Identical(Counting(kFloat32))) << file;
  }
  const Tensor labels = ValueOrFail(ReadAll("\0\0\x08\1\0\0\0\3\x09\0\xFF"s)).at("");
  EXPECT_TRUE(labels.Identical(Tensor::FromInts({kUInt8, {3}}, {9, 0, 255})));
}

TEST(LoadArrayFile, DecodesOnlyWhatIsWanted) {
  EXPECT_EQ(ValueOrFail(LoadOddity("scalar")).size(), 1);
  EXPECT_TRUE(
      ValueOrFail(LoadOddity("scalar")).at("scalar").Identical(Tensor::Scalar(kFloat64, 2.5)));
  EXPECT_EQ(ToString(ValueOrFail(LoadOddity("empty")).at("empty").type()), "int32[0,3]");
  ExpectRefusal(LoadOddity("pickled").status(), {"oddities.npz: array \"pickled\"", "Python"});
  ExpectRefusal(LoadOddity("words").status(), {"\"words\"", "strings"});
  ExpectRefusal(LoadOddity("complex").status(), {"complex numbers"});
  ExpectRefusal(LoadOddity("records").status(), {"holds records"});
}

TEST(LoadArrayFile, MakesEveryTrueByteAOne) {
  EXPECT_EQ(BytesOf(ValueOrFail(LoadOddity("bools")).at("bools")), "\0\1\1\1"s);
}

TEST(ReadArrays, UsesAlignedElementsInPlaceAndCopiesOthers) {
  const auto all = [](absl::string_view) { return true; };
  const SharedBytes file = ReadFile(Fixture("plain.npy"));
  EXPECT_EQ(ValueOrFail(ReadArrays(file, all)).at("").data<char>(), file.view.data() + 128);

  const SharedBytes shifted = SharedBytes::Own(absl::StrCat(" ", file.view)).Part(1);
  const Tensor copy = ValueOrFail(ReadArrays(shifted, all)).at("");
  EXPECT_EQ(reinterpret_cast<uintptr_t>(copy.data()) % sizeof(float), 0);
  EXPECT_TRUE(copy.Identical(Counting(kFloat32)));
}

TEST(ReadArrays, RefusesEveryCutFile) {
  for (const char* file :
       {"plain.npy", "layouts.npz", "dtypes.safetensors", "two-members.idx.gz"}) {
    const std::string whole = ContentsOf(Fixture(file));
    for (size_t size = 0; size < whole.size(); ++size) {
      ASSERT_FALSE(ReadAll(whole.substr(0, size)).ok()) << file << " cut to " << size;
    }
  }
}

TEST(ReadArrays, NeverGivesWrongNumbersFromADamagedArchive) {
  for (const char* file : {"layouts.npz", "two-members.idx.gz"}) {
    const std::string whole = ContentsOf(Fixture(file));
    for (size_t at = 0; at < whole.size(); ++at) {
      std::string damaged = whole;
      damaged[at] = static_cast<char>(damaged[at] ^ (1 << at % 8));
      for (const auto& [name, tensor] : ReadAll(damaged).value_or(NamedTensors())) {
        ASSERT_TRUE(tensor.Identical(Counting(kFloat32))) << file << " byte " << at;
      }
    }
  }
}

TEST(ReadArrays, NamesTheFaultInASafetensorsEntry) {
  const auto read = [](const std::string& entry) {
    return ReadAll(Safetensors("{\"w\":" + entry + "}", "1234")).status();
  };
  ExpectRefusal(read(R"({"dtype":"F32","shape":[2],"data_offsets":[0,4]})"),
                {"array \"w\"", "needs 8 bytes, but holds 4", "size of float16[2]"});
  ExpectRefusal(read(R"({"dtype":"F8_E5M2","shape":[4],"data_offsets":[0,4]})"), {"F8_E5M2"});
  ExpectRefusal(read(R"({"dtype":"U8","shape":[-4],"data_offsets":[0,4]})"), {"\"shape\""});
  ExpectRefusal(read(R"({"dtype":"U8","shape":[4],"data_offsets":[4,0]})"), {"data_offsets"});
  ExpectRefusal(read("7"), {"no \"dtype\""});
  ExpectRefusal(read("{"), {"not valid JSON"});
}

TEST(ReadArrays, RefusesAHeaderOfTooManyValuesBeforeItParsesThem) {
  ExpectRefusal(ReadAll(Safetensors("{\"w\":[" + std::string(4'000'000, ','), "")).status(),
                {"limit of 4000000"});
}

TEST(ReadArrays, RefusesAnArchiveWhoseEntriesShareTheirBytes) {
  const ScratchFolder folder;
  const Tensor large = Tensor::Zeros({kUInt8, {5000}});
  ASSERT_TRUE(SaveArrayFile({{"a", large}, {"b", Counting(kInt8)}}, folder.Path("a.npz")).ok());
  std::string bytes = ContentsOf(folder.Path("a.npz"));
  // The directory's second record becomes its first, but for the name that follows it.
  constexpr size_t kRecordBytes = 46;
  const std::string first = bytes.substr(bytes.find("PK\1\2"), kRecordBytes);
  bytes.replace(bytes.rfind("PK\1\2"), kRecordBytes, first);
  ExpectRefusal(ReadAll(bytes).status(), {"entries claim more than"});
}

TEST(SaveArrayFile, WritesTheBytesThatNumPyWrites) {
  const ScratchFolder folder;
  ASSERT_TRUE(SaveArrayFile({{"any", Counting(kFloat32)}}, folder.Path("a.npy")).ok());
  EXPECT_EQ(ContentsOf(folder.Path("a.npy")), ContentsOf(Fixture("plain.npy")));
}

TEST(SaveArrayFile, RoundTripsAllDTypesShapesAndNames) {
  NamedTensors arrays = {{"entrée/x:0", Tensor::Scalar(kFloat32, -0.0)},
                         {"输出, y=1.npy", Tensor::Zeros({kInt8, {0, 3}})},
                         {"", Tensor::Zeros({kBool, {3}})}};
  for (int i = 0; i < kDTypeCount; ++i) {
    arrays[std::string(NameOf(static_cast<DType>(i)))] = Counting(static_cast<DType>(i));
  }
  const ScratchFolder folder;
  for (const std::string file : {"a.safetensors", "a.npz", "no extension"}) {
    ASSERT_TRUE(SaveArrayFile(arrays, folder.Path(file)).ok());
    const NamedTensors loaded = ValueOrFail(LoadArrayFile(folder.Path(file)));
    EXPECT_EQ(loaded.size(), arrays.size());
    for (const auto& [name, tensor] : arrays) {
      const bool widened = name == "bfloat16" && file != "a.safetensors";
      EXPECT_TRUE(loaded.at(name).Identical(widened ? Counting(kFloat32) : tensor)) << name;
    }
    ASSERT_TRUE(SaveArrayFile({}, folder.Path(file)).ok());
    EXPECT_TRUE(ValueOrFail(LoadArrayFile(folder.Path(file))).empty());
  }
}

TEST(SaveArrayFile, WritesNothingThatTheFormatCannotHold) {
  const ScratchFolder folder;
  const Tensor one = Tensor::Scalar(kFloat32, 1);
  ExpectRefusal(SaveArrayFile({{"a", one}, {"b", one}}, folder.Path("a.npy")), {"a.npy", "are 2"});
  ExpectRefusal(SaveArrayFile({{"\xFF", one}}, folder.Path("a.npz")), {"UTF-8"});
  ExpectRefusal(SaveArrayFile({{"a\0b"s, one}}, folder.Path("a.npz")), {"zero"});
  ExpectRefusal(SaveArrayFile({{"\xFF", one}}, folder.Path("a.safetensors")), {"UTF-8"});
  EXPECT_TRUE(folder.List().empty());
}

}  // namespace
}  // namespace flatgrad
