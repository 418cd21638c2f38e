#include "cli/data_flags.h"

#include <limits>

#include "base/refusal.h"

namespace flatgrad::cli {
namespace {

char SeparatorNamed(const std::string& name) {
  if (name == "tab" || name == "\\t") return '\t';
  if (name == "space") return ' ';
  Require(name.size() <= 1 && name != "\"", "--separator is ", Quoted(name),
          ", but must be one character, tab or space.");
  return name.empty() ? '\0' : name[0];
}

}  // namespace

void DataFlags::Declare(Flags& flags) {
  flags.Group("Tables and pictures");
  flags.List("--target", "COLUMN", options_.targets,
             "The labels' column, by name or number (default: a likely one, or the last)");
  flags.List("--ignore", "COLUMN", options_.ignored, "A column to leave out");
  flags.Choice("--scaling", {"standard", "none", "unit", "signed", "imagenet"}, options_.scaling,
               "Default: the model's own; else standard for columns, imagenet for colour, unit "
               "for grey");
  flags.Integer(
      "--picture-size", 1, kMaxPictureSize, options_.picture_size,
      "Height and width, where the model leaves them open (default: as published, or 224)");
  flags.Text("--separator", "CHARACTER", separator_, "Between cells; also tab or space");
  flags.Choice("--decimal", {"point", "comma"}, decimal_, "The decimal mark");
  flags.Integer("--header-row", 0, std::numeric_limits<int32_t>::max(), header_row_,
                "The row that names the columns, or 0 for none");
  flags.Text("--encoding", "NAME", options_.encoding,
             "Of a table, such as windows-1252 (default: UTF-8)");
  flags.Group("Options");
}

DataOptions DataFlags::Options() const {
  DataOptions options = options_;
  options.separator = SeparatorNamed(separator_);
  if (!decimal_.empty()) options.decimal = decimal_ == "comma" ? ',' : '.';
  if (header_row_ >= 0) options.header_row = header_row_;
  return options;
}

}  // namespace flatgrad::cli
