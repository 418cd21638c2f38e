// The command's flags, and its distance from the engine.
#include "api/command/flags.h"

#include <filesystem>
#include <set>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "tests/cli/shell.h"

namespace flatgrad::api {
namespace {

TEST(Flags, AreOptionsOfTheCallsUnlessTheyAreKnownToBeTheCommandsOwn) {
  std::set<absl::string_view> own;
  for (const OptionGroup& group : OptionGroups()) {
    for (const OptionRow& row : group.rows) {
      if (FindOption(row.name, ~kEveryVerb) == nullptr) own.insert(row.name);
    }
  }
  EXPECT_THAT(own, ::testing::UnorderedElementsAre(
                       "model", "op", "o", "emit", "jvp", "hvp", "jacobian", "hessian", "grad",
                       "seconds", "profile", "program", "trace", "json", "markdown", "nodes",
                       "avx512", "prompt", "prompt_file"));
}

TEST(Flags, HaveRulesOnlyAboutOptionsThatExist) {
  for (const OptionRule& rule : OptionRules()) {
    for (const absl::string_view name :
         absl::StrSplit(absl::StrCat(rule.names, " ", rule.other), ' ', absl::SkipEmpty())) {
      EXPECT_NE(FindOption(name, ~Takers{0}), nullptr) << name;
    }
  }
}

TEST_F(ShellTest, FlagsKeepToTheirRowsAndRules) {
  const std::string train = "train model.fg --data d.npz -o out.fg ";
  ExpectBadInput("train model.fg -o out.fg", {"--data is required"});
  ExpectBadInput(train + "--patience 0", {R"(--patience is "0")", "from 1"});
  ExpectBadInput(train + "--best-by luck", {"one of loss, accuracy"});
  ExpectBadInput(train + "--memory-limit 2X", {"such as 512M"});
  ExpectBadInput(train + "--separator ab", {"one character"});
  ExpectBadInput(train + "--decay-steps 5", {"--decay-steps requires --schedule"});
  ExpectBadInput(train + "--training-mode --no-training-mode", {"excludes"});
}

// The lint judges each include alone, and so cannot see this.
TEST(TheCommand, ReachesNoHeaderOfTheEngine) {
  std::vector<std::string> reached;
  for (const auto& entry : std::filesystem::directory_iterator("cli"))
    reached.push_back(entry.path());
  const size_t own = reached.size();
  for (size_t index = 0; index < reached.size(); ++index) {
    for (absl::string_view line : absl::StrSplit(ContentsOf(reached[index]), '\n')) {
      if (!absl::ConsumePrefix(&line, "#include \"")) continue;
      const std::string header(line.substr(0, line.find('"')));
      const std::string room = header.substr(0, header.find('/'));
      EXPECT_THAT(room, ::testing::AnyOf("cli", "api", "flatgrad", "absl", "hwy"))
          << reached[index];
      if (room == "api" && std::ranges::count(reached, header) == 0) reached.push_back(header);
    }
  }
  EXPECT_GT(reached.size(), own);
}

}  // namespace
}  // namespace flatgrad::api
