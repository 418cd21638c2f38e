#include "io/data/tables/dates.h"

#include <gtest/gtest.h>

#include <ctime>
#include <random>

namespace flatgrad {
namespace {

TEST(Dates, EverySpellingGivesTheDayThatTheCLibraryCounts) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    const time_t minutes = random() % (60 * 24 * 365 * 90);
    const time_t seconds = 60 * minutes;
    const auto spelt = [&](const char* format) {
      std::tm fields{};
      char text[80];
      return std::string(text,
                         std::strftime(text, sizeof text, format, gmtime_r(&seconds, &fields)));
    };
    const double moment = static_cast<double>(minutes) / (60 * 24);
    for (const char* format : {"%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%d.%m.%y", "%-d. %-m. %Y",
                               "%d-%b-%y", "%B %-d, %Y", "%a, %d %b %Y", "%Y %b %d"}) {
      EXPECT_EQ(ParseDate(spelt(format)).day_first, std::floor(moment)) << spelt(format);
    }
    for (const char* format : {"%FT%TZ", "%F %R", "%F %T.000000+00:00", "%-m/%-d/%Y %-I:%M %p",
                               "%b %d, %Y, %I:%M:%S%P", "%a, %d %b %Y %T GMT"}) {
      EXPECT_NEAR(ParseDate(spelt(format)).month_first, moment, 1e-9) << spelt(format);
    }
  }
}

TEST(Dates, AZoneMovesTheTimeAndAMonthStartsOnItsFirst) {
  EXPECT_EQ(ParseDate("1970-01-02T06:00:00+06:00").day_first, 1);
  EXPECT_EQ(ParseDate("1970-01-01 18:30 -0530").day_first, 1);
  for (const char* cell : {"1970-02", "Feb 1970", "February 1st, 1970"}) {
    EXPECT_EQ(ParseDate(cell).day_first, 31) << cell;
  }
}

TEST(Dates, OnlyADayPastTwelveShowsTheOrder) {
  EXPECT_EQ(ParseDate("13/01/2024").SoleOrder(), DateOrder::kDayFirst);
  EXPECT_EQ(ParseDate("01/13/2024").SoleOrder(), DateOrder::kMonthFirst);
  const CellDate both = ParseDate("01/02/1970");
  EXPECT_EQ(both.SoleOrder(), DateOrder::kUnknown);
  EXPECT_EQ(std::pair(both.day_first, both.month_first), std::pair(31.0, 1.0));
}

TEST(Dates, OtherTextIsNone) {
  for (const char* cell :
       {"", "May", "May 5", "2023-02-29", "13/13/2024", "1.2.3", "10-20", "12:30", "192.168.1.1",
        "555-123-4567", "2024-01-31 25:00", "2024-01-31 late", "1 2 2024", "A-12-2024",
        "2024-01-3100", "12345-01-01"}) {
    EXPECT_FALSE(ParseDate(cell)) << cell;
  }
}

}  // namespace
}  // namespace flatgrad
