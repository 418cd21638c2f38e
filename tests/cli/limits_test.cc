// Past a limit of docs/limits.md the command refuses, within a cap on its memory and CPU time.
#include <bit>

#include "absl/base/config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "base/free_memory.h"
#include "io/archives/zip.h"
#include "tests/cli/shell.h"

namespace flatgrad {
namespace {

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
constexpr bool kCanCap = false;  // ASan maps terabytes.
#else
constexpr bool kCanCap = true;
#endif

class LimitsTest : public ShellTest {
 protected:
  void ExpectRefused(const std::string& arguments, const std::vector<std::string>& words,
                     int cap_mib = 1024) {
    SCOPED_TRACE(arguments);
    const std::string caps = kCanCap ? absl::StrCat("ulimit -t 20 -v ", cap_mib << 10, "; ") : "";
    EXPECT_EQ(Shell(absl::StrCat(caps, "flatgrad ", arguments)), 2) << err_;
    for (const std::string& word : words) EXPECT_THAT(err_, ::testing::HasSubstr(word));
  }

  // Its nodes lead from the parameter "a" to "z".
  void WriteModel(const std::string& nodes, const std::string& outputs = R"("z")") const {
    folder_.Write("model.json", absl::Substitute(R"({"nodes": [$0], "outputs": [$1],
        "parameters": [{"name": "a", "dtype": "float32", "shape": [], "values": [1]}],
        "functions": [$2]})",
                                                 nodes, outputs, absl::StrJoin(functions_, ",")));
  }

  static std::string Call(const std::string& op) {
    return absl::Substitute(R"({"op": "$0", "inputs": ["a"], "outputs": ["z"]})", op);
  }
  // A partner of any order that is defined from "a" to "z".
  static std::string Partner(std::string op, int order) {
    std::vector<std::string> inputs(1, R"("a")");
    std::vector<std::string> outputs(1, R"("")");
    for (; order > 0; --order) {
      op += "_bp";
      const size_t count = inputs.size();
      inputs.resize(count + outputs.size(), R"("a")");
      outputs.resize(count, R"("")");
    }
    outputs[0] = R"("z")";
    return absl::Substitute(R"({"op": "$0", "inputs": [$1], "outputs": [$2]})", op,
                            absl::StrJoin(inputs, ","), absl::StrJoin(outputs, ","));
  }
  void AddFunction(const std::string& name, const std::string& nodes, bool is_partner = false) {
    functions_.push_back(absl::Substitute(
        R"({"name": "$0", "inputs": [{"name": "a"}$1], "nodes": [$2], "outputs": ["z"]})", name,
        is_partner ? R"(, {"name": "upstream"})" : "", nodes));
  }
  // STEM0 calls `last` 2^levels times.
  void AddDoublings(const std::string& stem, int levels, const std::string& last) {
    for (int level = 0; level < levels; ++level) {
      AddFunction(absl::StrCat(stem, level),
                  absl::Substitute(R"({"op": "$0", "inputs": ["a"], "outputs": ["b"]},
                                      {"op": "$0", "inputs": ["b"], "outputs": ["z"]})",
                                   level + 1 < levels ? absl::StrCat(stem, level + 1) : last));
    }
  }

  // A node that stretches "a" to so many floats.
  static std::string Huge(const std::string& name, int64_t count) {
    return absl::Substitute(
        R"({"op": "broadcast_to", "inputs": ["a"], "outputs": ["$0"], "attrs": {"shape": [$1]}})",
        name, count);
  }

  std::vector<std::string> functions_;
};

TEST_F(LimitsTest, EveryVerbRefusesCallsThatDoubleAndDouble) {
  AddDoublings("f", 40, "sin");
  WriteModel(Call("f0"));
  for (const char* verb : {"run", "grad", "check", "inspect", "bench"}) {
    ExpectRefused(absl::StrCat(verb, " model.json"), {"limit of 10000000 nodes"});
  }
}

TEST_F(LimitsTest, CallsThatOnlyAGradientMultipliesAreRefusedOnlyThere) {
  AddDoublings("f", 13, "g");
  AddFunction("g", Call("sin"));
  AddFunction("g_bp", Call("h0"), /*is_partner=*/true);
  AddDoublings("h", 13, "sin");
  WriteModel(Call("f0"));
  Do("inspect model.json");
  ExpectRefused("grad model.json", {"limit of 10000000 nodes"});
  ExpectRefused("check model.json", {"limit of 10000000 nodes"});
}

TEST_F(LimitsTest, ANodeCountsByItsOperands) {
  AddDoublings("f", 20, "wide");
  AddFunction("wide",
              absl::Substitute(R"({"op": "mergeadd", "inputs": [$0], "outputs": ["z"]})",
                               absl::StrJoin(std::vector<std::string>(1000, R"("a")"), ",")));
  WriteModel(Call("f0"));
  ExpectRefused("run model.json", {"limit of 10000000 nodes"});
}

TEST_F(LimitsTest, APartnerThatComesBackToItselfThroughAGradientIsACycle) {
  AddFunction("g", Call("sin"));
  AddFunction("h", Call("g"));
  AddFunction("g_bp", Partner("h", 1), /*is_partner=*/true);
  WriteModel(Call("g"));
  ExpectRefused("grad model.json", {"calls itself"});
}

TEST_F(LimitsTest, CallsNestSixtyFourDeep) {
  AddFunction("f1", Call("sin"));
  for (int depth = 2; depth <= 65; ++depth) {
    if (depth == 65) Do("grad model.json");
    AddFunction(absl::StrCat("f", depth), Call(absl::StrCat("f", depth - 1)));
    WriteModel(Call(absl::StrCat("f", depth)));
  }
  ExpectRefused("run model.json", {"limit of 64 deep"});
}

TEST_F(LimitsTest, OrdersOfDerivativesAddUpThroughCalls) {
  WriteModel(Partner("sin", 8));
  Do("run model.json");
  ExpectRefused("grad model.json", {"order 9", "limit is 8"});
  AddFunction("f", Partner("sin", 5));
  WriteModel(Partner("f", 5));
  ExpectRefused("run model.json", {"order 10", "limit is 8"});
}

TEST_F(LimitsTest, JsonNestsOnlySoDeep) {
  WriteModel(R"({"op": "sin", "attrs": {"x": )" + std::string(100'000, '['));
  ExpectRefused("run model.json", {"limit is 64 levels"});
}

TEST_F(LimitsTest, AGraphHasOnlySoManyNodes) {
  // In ONNX, a version and a graph of 10,000,001 empty nodes.
  std::string nodes("\x0A\x00", 2);
  while (nodes.size() < 20'000'002) nodes += nodes;
  folder_.Write("model.onnx", "\x08\x08\x3A\x82\xDA\xC4\x09" + nodes.substr(0, 20'000'002));
  ExpectRefused("inspect model.onnx", {"limit of 10000000 nodes"});
}

TEST_F(LimitsTest, AnArchiveUnpacksOnlySoFar) {
  std::string zip;
  WriteZip({{"x.npy", {SharedBytes::Own(std::string(5 << 20, '\0'))}}},
           [&](absl::string_view piece) { absl::StrAppend(&zip, piece); });
  // With a ZIP64 field, the entry in the directory claims to be deflated from 5 GiB.
  const size_t entry = zip.rfind("PK\x01\x02");
  const size_t end = zip.rfind("PK\x05\x06");
  const auto size = std::bit_cast<std::array<char, 8>>(int64_t{5} << 30);
  zip[end + 12] += 12;  // The directory's size.
  zip.insert(end, std::string("\x01\x00\x08\x00", 4) + std::string(size.begin(), size.end()));
  zip[entry + 10] = 8;  // The method.
  zip.replace(entry + 24, 4, "\xFF\xFF\xFF\xFF");
  zip[entry + 30] = 12;  // The size of the extra fields.
  folder_.Write("bomb.zip", zip);
  folder_.Write("model.json", R"({"inputs": [{"name": "x"}], "outputs": ["x"]})");
  ExpectRefused("run model.json -i bomb.zip", {"limit of 4096 MiB"});
}

TEST_F(LimitsTest, ARowHasOnlySoManyCells) {
  folder_.Write("model.json", R"({"inputs": [{"name": "x", "shape": [-1, 2]}], "outputs": ["x"]})");
  folder_.Write("wide.csv", "1,2\n3,4\n" + std::string(4'000'001, ','));
  ExpectRefused("run model.json -i wide.csv", {"row 3", "limit of 4000000 cells"});
}

TEST_F(LimitsTest, ResultsThatFitOneByOneButNotTogetherAreRefusedBeforeTheRun) {
  const int64_t count = FindFreeMemory().value().bytes / 2 / 4;
  WriteModel(absl::StrJoin({Huge("x", count), Huge("y", count + 1), Huge("z", count + 2)}, ","),
             R"("x", "y", "z")");
  ExpectRefused("run model.json",
                {absl::StrCat("out of memory: ", 12 * count + 12, " more bytes")});
}

TEST_F(LimitsTest, ACapOnMemoryGivesAnErrorWithTheSize) {
  if (!kCanCap) GTEST_SKIP();
  WriteModel(Huge("z", 1 << 28));
  ExpectRefused("run model.json", {"1073741824 more bytes", "allows 1024 MiB"});
  AddDoublings("f", 20, "sin");
  WriteModel(Call("f0"));
  ExpectRefused("grad model.json", {"out of memory: ", " more bytes", "allows 100 MiB"}, 100);
}

TEST_F(LimitsTest, ThreadsThatCannotStartGiveAnError) {
  if (!kCanCap) GTEST_SKIP();
  AddDoublings("f", 10, "sin");
  WriteModel(Call("f0"));
  // Whether enough of them start before the work is done is up to the system.
  const int status = Shell("ulimit -v 100000; flatgrad check model.json --threads 1000");
  EXPECT_THAT(status, ::testing::AnyOf(0, 2)) << err_;
  EXPECT_EQ(absl::StartsWith(err_, "RESOURCE_EXHAUSTED"), status == 2) << err_;
}

}  // namespace
}  // namespace flatgrad
