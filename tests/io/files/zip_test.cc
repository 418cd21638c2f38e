// Archives as we write them and libzip reads them.
#include "io/archives/zip.h"

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"

namespace flatgrad {
namespace {

TEST(Zip, PiecesReachTheSinkWithNoCopy) {
  const SharedBytes piece = SharedBytes::Own(std::string(1000, 'x'));
  int shared = 0;
  WriteZip({{"a", {piece, piece}}},
           [&](absl::string_view bytes) { shared += bytes.data() == piece.view.data() ? 1 : 0; });
  EXPECT_EQ(shared, 2);
}

TEST(Zip, HoldsMoreEntriesThanItsLastRecordCanCount) {
  std::vector<ZipEntry> entries(65'537);
  for (size_t i = 0; i < entries.size(); ++i) entries[i].name = absl::StrCat("\u00E9", i);
  entries.back().pieces = {SharedBytes::Own("the "), SharedBytes::Own("last")};
  std::string archive;
  WriteZip(entries, [&](absl::string_view bytes) { absl::StrAppend(&archive, bytes); });
  const ZipReader reader(archive);
  ASSERT_EQ(reader.names().size(), entries.size());
  EXPECT_EQ(reader.names().back(), entries.back().name);
  EXPECT_EQ(reader.Read(entries.size() - 1).view, "the last");
}

}  // namespace
}  // namespace flatgrad
