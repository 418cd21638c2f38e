// Tables in memory, from C++ and from C.
#include <cmath>
#include <fstream>

#include "flatgrad/c_api.h"
#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const Options kQuick = {{"l2", 0.0}, {"epochs", 100}};

Model Trained(const Option& data) {
  Options options = kQuick;
  options.emplace("data", data);
  return Must(TrainPerceptron(options)).model;
}

TEST(DataFrames, TrainAsTheirCsvFileDoes) {
  const std::string path = testing::TempDir() + "flatgrad_data_frame.csv";
  std::ofstream(path) << "id,size,town,seen,k\n1,1.5,York,2024-01-05,a\n2,,Bath,2024-03-01,b\n"
                         "3,2,,,a\n4,8,Bath,2024-02-11,b\n5,3,York,2024-02-12,\n";
  DataFrame frame;
  frame.AddNumbers("id", {std::vector<int32_t>{1, 2, 3, 4, 5}, {5}})
      .AddNumbers("size", Vector({1.5, NAN, 2, 8, 3}))
      .AddCodes("town", {std::vector<int8_t>{1, 0, -1, 0, 1}, {5}}, {"Bath", "York"})
      .AddTexts("seen", {"5 Jan 2024", "1 Mar 2024", "", "11 Feb 2024", "12 Feb 2024"})
      .AddTexts("k", {"a", "b", "a", "b", ""});
  const Model model = Trained(frame);
  EXPECT_EQ(FloatsOf(model.parameters().at("hidden1/w")),
            FloatsOf(Trained(path).parameters().at("hidden1/w")));
  std::remove(path.c_str());

  const Predictions found = Must(Predict(model, frame));
  EXPECT_THAT(found.id_columns, ElementsAre("id"));
  ASSERT_EQ(found.answers.size(), 5);
  EXPECT_THAT(found.answers[3].ids, ElementsAre("4"));
  EXPECT_EQ(found.answers[3].label, "b");

  const Scorecard card = Must(Evaluate(model, {}, {{"data", frame}}));
  EXPECT_EQ(card.accuracy, 1);
  EXPECT_THAT(card.confusion, ElementsAre(ElementsAre(2, 0), ElementsAre(0, 2)));
  EXPECT_THAT(card.warnings, testing::Contains(HasSubstr("row 5, which holds no label")));
}

TEST(DataFrames, ABadColumnIsNamed) {
  const auto training = [](const DataFrame& frame) { return TrainPerceptron({{"data", frame}}); };
  const DataFrame labels = DataFrame().AddTexts("label", {"a", "b"});
  EXPECT_ERROR(training({}), "no columns");
  EXPECT_ERROR(training(DataFrame(labels).AddNumbers("n", Vector({1}))), "\"n\" has 1 rows");
  EXPECT_ERROR(training(DataFrame(labels).AddNumbers("n", {Floats{1, 2}, {1, 2}})), "a vector");
  EXPECT_ERROR(training(DataFrame(labels).AddCodes("c", {std::vector{0, 1}, {2}}, {"x"})),
               "code 1");
  EXPECT_ERROR(TrainPerceptron({}), "must be a table");
}

TEST(Evaluating, TakesArraysToo) {
  const Scorecard card = Must(Evaluate(Line(), LineInputs()));  // It predicts -1.5 and -2.5 for 0.
  EXPECT_EQ(card.loss, 4.25);
  EXPECT_EQ(card.accuracy, std::nullopt);
  ASSERT_EQ(card.errors.size(), 1);
  EXPECT_EQ(card.errors[0].mae, 2);
  EXPECT_TRUE(std::isnan(card.errors[0].r2));
}

TEST(Explaining, RanksTheColumnsOfAnArray) {
  const Explanation found = Must(Explain(Line(), LineInputs()));  // y is x times [0.5, -1].
  EXPECT_THAT(FloatsOf(found.maps.at("x")), ElementsAre(0.5, -2, 1.5, -4));
  EXPECT_EQ(found.Ranked(1)[0].name, "x[1]");
  EXPECT_THAT(found.text, HasSubstr("sample 2: output 0 scores -2.5, and 0 at the baseline\n"));
}

TEST(DataFrames, ServeCToo) {
  const double sizes[] = {1, 2, NAN, 8, 9};
  const char* const names[] = {"p", "q", "r", "s", "t"};
  const char* const kinds[] = {"small", "small", nullptr, "large", "large"};
  const flatgrad_column columns[] = {
      {"id", 5, nullptr, names}, {"size", 5, sizes, nullptr}, {"kind", 5, nullptr, kinds}, {}};
  const flatgrad_option data[] = {FLATGRAD_COLUMNS("data", columns), {}};
  flatgrad_train_result* trained = nullptr;
  ASSERT_EQ(flatgrad_train_perceptron(data, nullptr, nullptr, &trained), nullptr);

  flatgrad_predictions* found = nullptr;
  ASSERT_EQ(flatgrad_predict_columns(trained->model, columns, nullptr, &found), nullptr);
  EXPECT_STREQ(flatgrad_predictions_id_columns(found)[0], "id");
  EXPECT_STREQ(flatgrad_predictions_targets(found)[0], "kind");
  EXPECT_STREQ(flatgrad_predictions_classes(found)[1], "small");
  const flatgrad_answer* last = flatgrad_predictions_answer(found, 4);
  EXPECT_STREQ(last->label, "large");
  EXPECT_STREQ(last->ids[0], "t");
  EXPECT_EQ(last->ids[1], nullptr);

  flatgrad_explanation* why = nullptr;
  ASSERT_EQ(flatgrad_explain_columns(trained->model, columns, nullptr, &why), nullptr);
  const flatgrad_explained* row = flatgrad_explanation_sample(why, 4);
  EXPECT_STREQ(row->label, "large");
  ASSERT_EQ(row->part_count, 1);
  EXPECT_STREQ(row->parts[0], "size");
  const double change = row->score - row->baseline_score;
  EXPECT_NEAR(row->weights[0], change, 0.01 * std::fabs(change));
  EXPECT_EQ(flatgrad_explanation_sample(why, 5), nullptr);
  flatgrad_explanation_free(why);

  flatgrad_scorecard* card = nullptr;
  ASSERT_EQ(flatgrad_evaluate(trained->model, nullptr, data, &card), nullptr);
  EXPECT_EQ(card->accuracy, 1);
  EXPECT_THAT(std::vector(card->confusion, card->confusion + 4), ElementsAre(2, 0, 0, 2));
  EXPECT_EQ(flatgrad_scorecard_errors(card, 0), nullptr);
  flatgrad_scorecard_free(card);
  flatgrad_predictions_free(found);
  flatgrad_train_result_free(trained);
}

}  // namespace
}  // namespace flatgrad
