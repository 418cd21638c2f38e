// From a table and no model to answers and scores.
#include <cmath>
#include <random>

#include "tests/cli/shell.h"

namespace flatgrad {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

class TableCommand : public ShellTest {
 protected:
  // Points inside and outside a ring, which no linear model tells apart.
  void WriteRings(const std::string& name, int rows) {
    std::string text = "id,u,v,place\n";
    for (int row = 0; row < rows; ++row) {
      const double angle = uniform_(random_) * 6.283;
      const double radius = 1 + row % 2 + 0.3 * uniform_(random_);
      absl::StrAppend(&text, "=", row, ",", radius * std::cos(angle), ",", radius * std::sin(angle),
                      row % 2 == 0 ? ",in\n" : ",out\n");
    }
    folder_.Write(name, text);
  }

  double Score(const std::string& field) {
    const std::string json = Do("eval m.fg --data test.csv --json");
    return std::stod(json.substr(json.find("\"" + field + "\":") + field.size() + 3));
  }

  std::mt19937 random_{0};
  std::uniform_real_distribution<double> uniform_;
};

TEST_F(TableCommand, LearnsWithNoModelAndKeepsIdsAsText) {
  WriteRings("train.csv", 100);
  WriteRings("test.csv", 40);
  Do("train --data train.csv -o m.fg");
  EXPECT_EQ(Score("accuracy"), 1);
  EXPECT_THAT(out_, HasSubstr(R"("classes":["in","out"],"confusion":[[20,0],[0,20]])"));
  EXPECT_THAT(Do("eval m.fg --data test.csv"), HasSubstr("100.00% (40 of 40)"));
  EXPECT_THAT(Do("run m.fg -i test.csv"), StartsWith("=0: in ("));
  Do("run m.fg -i test.csv -o answers.csv");
  EXPECT_THAT(ContentsOf(folder_.Path("answers.csv")), StartsWith("id,place,probability\n'=0,in,"));
  Do("run m.fg -i test.csv --ignore id -o answers.csv");
  EXPECT_THAT(ContentsOf(folder_.Path("answers.csv")), StartsWith("place,probability\nin,"));

  Do("train --data train.csv --threads 1 -o again.fg");
  EXPECT_EQ(ContentsOf(folder_.Path("again.fg")), ContentsOf(folder_.Path("m.fg")));
  Do("train --data train.csv --layers 0 -o m.fg");
  EXPECT_LT(Score("accuracy"), 0.8);
}

TEST_F(TableCommand, DoesNotLearnNoiseByHeart) {
  for (const char* name : {"train.csv", "test.csv"}) {
    std::string text = "a,b,c,d,e,f,y\n";
    for (int row = 0; row < 200; ++row) {
      for (int column = 0; column < 7; ++column) {
        absl::StrAppend(&text, uniform_(random_), column < 6 ? "," : "\n");
      }
    }
    folder_.Write(name, text);
  }
  Do("train --data train.csv -o m.fg");
  EXPECT_GT(Score("r2"), -0.1);
  Do("train --data train.csv --l2 0 -o m.fg");
  EXPECT_LT(Score("r2"), -0.3);
}

TEST_F(TableCommand, SaysWhatNeedsAModel) {
  WriteRings("train.csv", 20);
  Save("train.npz", {{"x", Tensor::Zeros({kFloat32, {4, 2}})}});
  ExpectBadInput("train --data train.npz -o m.fg", {"must be a table"});
  ExpectBadInput("train --data train.csv --new-head 3 -o m.fg", {"--new-head", "MODEL"});
  ExpectBadInput("train --data train.csv -o train.csv", {"train.csv"});
  ExpectBadInput("eval --data train.csv", {"MODEL"});
  Do("train --data train.csv --l2 0 --epochs 1 -o m.fg");
  ExpectBadInput("train m.fg --data train.csv --width 8 -o n.fg", {"--width"});
}

}  // namespace
}  // namespace flatgrad
