#include "io/data/inputs/opener.h"

#include "base/joined.h"
#include "base/wording.h"
#include "graph/elements.h"
#include "io/data/columns/encode.h"
#include "io/data/inputs/text_inputs.h"
#include "io/data/samples/shards.h"
#include "io/data/task/classes.h"
#include "io/data/task/perceptron.h"
#include "io/data/task/picture_input.h"
#include "runtime/transform/values/text_feed.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// As ONNX allows for a weight that is also listed as an input.
std::vector<std::string> WeightsThatCanBeFed(const Graph& graph) {
  std::vector<std::string> names;
  for (const Leaf& leaf : graph.leaves) {
    const auto* stored = graph.signature().tensors.Find(graph.NameOf(leaf.value));
    if (stored != nullptr && stored->can_be_fed) names.push_back(graph.NameOf(leaf.value));
  }
  return names;
}

class Opener {
 public:
  Opener(const Graph& graph, const Sources& sources, const Need& need, const DataContext& context)
      : graph_(graph), sources_(sources), need_(need), context_(context) {}

  Opened Open() && {
    OpenArrays();
    if (!sources_.only_arrays()) OpenOthers();
    RequireAll();
    WarnOfFilledMask();
    WarnOfRawArrays();
    NumberClasses(graph_, opened_);
    return std::move(opened_);
  }

 private:
  bool learns() const { return need_.use == Use::kTraining; }
  bool IsFed(const std::string& name) const { return opened_.paths.contains(name); }

  void OpenArrays() {
    Receivers receivers{.noun = "input", .goes_by_path = need_.use != Use::kRunning};
    for (const Leaf* leaf : NeededInputs(graph_, need_.values)) {
      receivers.wanted.push_back(graph_.NameOf(leaf->value));
      // A lone array with no name is the tokens, if the other inputs follow from those.
      const bool is_optional =
          leaf->data || (sources_.arrays.size() == 1 && MayBeLeftOut(graph_, *leaf));
      if (!is_optional) receivers.required.push_back(graph_.NameOf(leaf->value));
    }
    if (need_.use == Use::kRunning)
      receivers.wanted = Joined(receivers.wanted, WeightsThatCanBeFed(graph_));
    if (!need_.new_labels.empty()) {
      receivers.wanted.push_back(need_.new_labels);
      receivers.required.push_back(need_.new_labels);
    }
    for (const auto* others : {&sources_.tables, &sources_.pictures}) {
      for (const Source& source : *others) std::erase(receivers.required, source.name);
    }
    FoundArrays found = FindArrays(sources_.arrays, receivers);
    spare_ = found.spare;
    if (need_.use == Use::kRunning) {
      LoadedArrays last = KeepLast(found);
      opened_ = {.arrays = std::move(last.arrays), .paths = std::move(last.paths)};
      return;
    }
    PairShards(found.shards);
    for (auto& [name, shards] : found.shards) {
      opened_.paths[name] = shards.front().path;
      opened_.samples[name] = JoinShards(std::move(shards));
    }
  }

  // All it has to say is which input takes the labels, if the loss has one.
  Task TaskOfLanguageModel() const {
    if (!need_.new_labels.empty()) return {.labels = Slot{need_.new_labels}};
    for (const Leaf* leaf : NeededInputs(graph_, need_.values)) {
      const std::string& name = graph_.NameOf(leaf->value);
      const auto& meanings = graph_.signature().ports.inputs;
      const bool takes_labels =
          name == "labels" || (meanings.contains(name) && meanings.at(name).labels_of);
      if (takes_labels && !IsOfTokens(graph_, *leaf)) return {.labels = Slot{name}};
    }
    return {};
  }

  Task FindTask() const {
    if (are_texts_ && !graph_.signature().preparation.text->next_token.empty())
      return TaskOfLanguageModel();
    if (need_.gets_head) {
      Task task = TaskOfPerceptron(need_.attach, need_.new_labels);
      task.builds = false;
      return task;
    }
    if (need_.new_labels.empty()) return TaskOfValues(graph_, need_.values, context_);
    if (need_.values.empty()) return TaskOfPerceptron(need_.attach, need_.new_labels);
    return TaskOfOutput(graph_, need_.values[0], need_.attach, need_.new_labels, context_);
  }

  // Has the labels that the preparation knows read from the user's columns.
  void MoveTargets(const NamedTable& table) {
    const std::vector<std::string>& names = context_.options.targets;
    const auto labels = opened_.preparation.columns.find(opened_.preparation.labels);
    if (names.empty() || labels == opened_.preparation.columns.end()) return;
    std::vector<Feature>& targets = labels->second.features;
    Require(names.size() == targets.size(), "the model predicts ",
            Counted(std::ssize(targets), "column"), ", but --target names ", names.size(), ".");
    // The model's own columns keep their outputs, in whatever order they are named.
    std::vector<std::string> others;
    for (const std::string& name : names) others.push_back(table.names()[table.Chosen(name)]);
    std::vector<Feature*> moved;
    for (Feature& target : targets) {
      const auto same = std::ranges::find(others, NameKey(target.column), NameKey);
      if (same == others.end()) {
        moved.push_back(&target);
      } else {
        others.erase(same);
      }
    }
    for (size_t at = 0; at < moved.size(); ++at) moved[at]->column = others[at];
  }

  // In tables whose columns the preparation knows already.
  void SkipUnlabelled(absl::Span<NamedTable> tables) const {
    const absl::Span<const Feature> targets = opened_.preparation.targets();
    if (targets.empty()) return;
    std::vector<std::string> columns;
    for (const Feature& target : targets) columns.push_back(target.column);
    for (NamedTable& table : tables) {
      table.SkipUnlabelled(columns, targets[0].words, context_.warnings);
    }
  }

  void OpenOthers() {
    opened_.task = FindTask();
    opened_.task.keeps_head = need_.use == Use::kValidation || need_.use == Use::kEvaluation;
    opened_.preparation = graph_.signature().preparation;
    if (are_texts_) OpenTexts(graph_, sources_, need_, context_, opened_);
    std::map<std::string, std::vector<Source>> tables;
    for (const Source& source : sources_.tables) {
      if (are_texts_) break;
      Require(source.form != Source::kJson, source.path,
              ": JSON Lines are read as text, but the model takes no tokens. If it does, name its "
              "tokenizer with --tokenizer when it is loaded. Save a table as CSV.");
      tables[source.name].push_back(source);
    }
    for (const auto& [name, group] : tables) {
      if (!name.empty()) OpenTables(group, Unfed(name));
    }
    if (!sources_.pictures.empty()) OpenPictures();
    if (tables.contains("")) OpenTables(tables[""], Unfed(""));
  }

  // The task, with only the inputs that are not fed yet, and of those only `name` unless it is "".
  Task Unfed(const std::string& name) const {
    Task task = opened_.task;
    const auto is_out = [&](const Slot& slot) {
      return IsFed(slot.name) || (!name.empty() && slot.name != name);
    };
    std::erase_if(task.features, is_out);
    if (task.labels && is_out(*task.labels)) task.labels.reset();
    return task;
  }

  void Keep(const std::string& name, std::shared_ptr<const Samples> samples, const Source& source) {
    opened_.samples[name] = std::move(samples);
    opened_.paths[name] = source.path;
    if (name != opened_.preparation.labels || opened_.preparation.targets().empty()) return;
    const Feature& target = opened_.preparation.targets()[0];
    opened_.has_class_places = !target.words.empty() && !target.one_hot;
  }

  void OpenTables(absl::Span<const Source> group, const Task& task) {
    Preparation& preparation = opened_.preparation;
    std::vector<std::string> inputs;
    inputs.reserve(task.features.size() + 1);
    for (const Slot& slot : task.features) inputs.push_back(slot.name);
    if (task.labels) inputs.push_back(task.labels->name);
    if (inputs.empty()) return;
    std::vector<NamedTable> tables;
    for (const Source& source : group)
      tables.emplace_back(source, context_.options.csv, preparation, inputs, context_.warnings);
    if (learns() || !std::ranges::all_of(
                        inputs, [&](auto& name) { return preparation.columns.contains(name); })) {
      Require(learns() || !preparation.picture, group[0].path,
              ": the model was trained on pictures, and this is a table.");
      LearnColumns(absl::MakeSpan(tables), task, context_.options, learns(), preparation,
                   context_.warnings);
      if (preparation.picture && preparation.columns.contains(preparation.picture->name)) {
        preparation.picture.reset();
      }
    } else if (task.labels) {
      if (need_.use == Use::kEvaluation) MoveTargets(tables[0]);
      if (!task.features.empty()) SkipUnlabelled(absl::MakeSpan(tables));
    }
    // Tables for different inputs are paired row by row.
    const std::map<int64_t, int64_t> empty_rows = EmptyRowsIn(tables);
    Require(first_table_.empty() || empty_rows == opened_.empty_rows, group[0].path, " and ",
            first_table_,
            " have empty rows in different places, so their rows do not pair up. Fill those in, or "
            "delete them from both.");
    if (first_table_.empty())
      std::tie(first_table_, opened_.empty_rows) = std::pair(group[0].path, empty_rows);
    RowIds ids;
    if (need_.keeps_ids && opened_.ids.columns.empty()) {
      ids = FindIds(tables[0], preparation, context_.options);
    }
    const NamedSamples encoded = EncodeTables(tables, preparation, inputs, ids, context_.warnings);
    if (!ids.columns.empty()) opened_.ids = std::move(ids);
    for (const auto& [name, samples] : encoded) {
      const auto axis = graph_.signature().ports.BatchAxisOf(name);
      Keep(name, axis <= 0 ? samples : SamplesOf(WithAxisMoved(samples->All(), 0, axis)), group[0]);
    }
  }

  void OpenPictures() {
    const Source& source = sources_.pictures[0];
    const std::optional<Slot> labels = Unfed("").labels;
    std::vector<PictureFile> files =
        ListPictures(sources_.pictures, labels.has_value(), context_.warnings);
    const std::vector<Slot> slots = Unfed(source.name).features;
    Require(!slots.empty(), source.path, ": no input is left to take pictures.");
    Require(slots.size() == 1, source.path, ": pictures could be for ", Quoted(slots[0].name),
            " or ", Quoted(slots.back().name), ". Say which, as NAME=PATH.");
    Require(graph_.signature().ports.BatchAxisOf(slots[0].name) == 0, source.path, ": input ",
            Quoted(slots[0].name),
            " does not have its samples on the first axis, as pictures need. Give it arrays.");
    std::optional<PictureInput>& input = opened_.preparation.picture;
    Require(learns() || !opened_.preparation.columns.contains(slots[0].name), source.path,
            ": the model was trained on a table, not on pictures.");
    opened_.preparation.columns.erase(slots[0].name);
    input = PictureInputFor(slots[0], opened_.preparation, context_.options, files, learns(),
                            context_.warnings);
    if (labels)
      Keep(labels->name,
           SamplesOf(About(source.path, [&] { return Classes(labels->name, files); })), source);
    for (const PictureFile& file : files) opened_.pictures.push_back(file.path);
    const auto kept =
        need_.use == Use::kRunning ? std::nullopt : std::optional(kMaxKeptPictureBytes);
    Keep(input->name, PictureSamples(std::move(files), *input, kept), source);
  }

  Tensor Classes(const std::string& name, absl::Span<const PictureFile> files) {
    auto& columns = opened_.preparation.columns;
    if (learns() || !columns.contains(name)) {
      Require(opened_.task.has_classes != false,
              "its folders are classes, but a squared error needs numbers.");
      std::map<std::string, int64_t> counts;
      for (const PictureFile& file : files) ++counts[file.label];
      WordCounts found;
      for (const auto& [label, count] : counts) found.push_back({label, count});
      columns[name] =
          ClassInput(opened_.task, "class", Merged(found, Merging::kNone), context_.warnings);
      columns[name].basis = {Authority::kUser};
      WarnOfSpellings(found, columns[name].features[0].words, sources_.pictures[0].path,
                      context_.warnings);
      opened_.preparation.labels = name;
    }
    const ColumnInput& input = columns[name];
    Tensor array = Tensor::Zeros(input.Batch(std::ssize(files)));
    const WordCoder coder(input.features[0]);
    for (int64_t sample = 0; sample < std::ssize(files); ++sample) {
      coder.Write(files[sample].label, array, sample * input.sample.size());
    }
    return array;
  }

  void RequireAll() const {
    NamedTensors fed;
    for (const auto& [name, path] : opened_.paths) fed[name] = {};
    const absl::Status status = Guarded([&] {
      RequireFed(graph_, NeededInputs(graph_, need_.values), fed);
      Require(need_.new_labels.empty() || IsFed(need_.new_labels), "no array is given for ",
              Quoted(need_.new_labels), ", which the attached loss needs.");
    });
    Require(status.ok(), status.message(),
            spare_.empty()
                ? " Give a file whose arrays have the inputs' names, or each as NAME=FILE."
                : absl::StrCat(" Arrays are matched by name, and the files also hold ",
                               QuotedList(spare_), ". NAME=FILE:ARRAY feeds one of those."));
  }

  // A mask under another name would be ignored, and padding would count as text.
  void WarnOfFilledMask() const {
    const TextInput* text = graph_.signature().preparation.text.get();
    if (text == nullptr || text->mask.empty() || IsFed(text->mask) || !IsFed(text->tokens) ||
        spare_.empty())
      return;
    context_.warnings.push_back(absl::StrCat("no array is given for ", Quoted(text->mask),
                                             ", so every token counts. The files also hold ",
                                             QuotedList(spare_),
                                             ", and NAME=FILE:ARRAY feeds one of those."));
  }

  bool IsTrainedOnText() const {
    const TextInput* text = graph_.signature().preparation.text.get();
    return text != nullptr && !text->columns.empty();
  }

  void WarnOfRawArrays() const {
    if (!sources_.only_arrays() || sources_.arrays.empty() ||
        graph_.signature().preparation.columns.empty() || IsTrainedOnText())
      return;
    context_.warnings.push_back(absl::StrCat(
        sources_.arrays[0].path,
        ": arrays are fed as they are, without the scaling that the model stores for the table or "
        "pictures that it was trained on."));
  }

  const Graph& graph_;
  const Sources& sources_;
  const Need& need_;
  const DataContext& context_;
  const bool are_texts_ = AreTexts(graph_, sources_, context_.options);
  Opened opened_;
  std::vector<std::string> spare_;
  std::string first_table_;
};

}  // namespace

Sources FindInputSources(const Graph& graph, absl::Span<const std::string> texts,
                         const std::string& new_labels) {
  std::vector<std::string> names =
      Joined(NamesOf(graph, graph.LeavesOf(LeafKind::kInput)), WeightsThatCanBeFed(graph));
  if (!new_labels.empty()) names.push_back(new_labels);
  return FindSources(texts, names, "input", graph.signature().preparation.text != nullptr);
}

Opened OpenInputs(const Graph& graph, const Sources& sources, const Need& need,
                  const DataContext& context) {
  return Opener(graph, sources, need, context).Open();
}

void RequireKnownWords(const Graph& graph, const Sources& sources, const Opened& opened) {
  const auto is_truth = [](const std::string& word) { return ParseTruth(word).has_value(); };
  for (const auto& [name, input] : opened.preparation.columns) {
    if (graph.signature().preparation.columns.contains(name) || name == opened.preparation.labels) {
      continue;
    }
    for (const Feature& feature : input.features) {
      if (std::ranges::all_of(feature.words, is_truth)) continue;
      Refuse(sources.tables[0].path, ": column ", Quoted(feature.column), " holds words, such as ",
             Quoted(feature.words[0]),
             ", and the model does not say which number each stands for. Write the numbers, or "
             "leave the column out with --ignore.");
    }
  }
}

void NumberClasses(const Graph& graph, Opened& opened) {
  const std::string& labels = opened.preparation.labels;
  const absl::Span<const Feature> targets = opened.preparation.targets();
  const auto& inputs = graph.signature().ports.inputs;
  const auto meaning = inputs.find(labels);
  if (!opened.has_class_places || meaning == inputs.end()) return;
  const auto& numbers = meaning->second.class_numbers;
  if (!numbers || numbers->value.size() != targets[0].words.size()) return;
  std::shared_ptr<const Samples>& samples = opened.samples.at(labels);
  const Tensor array = samples->All();
  std::vector<double> each = array.ToDoubles();
  for (double& place : each) place = static_cast<double>(numbers->value[std::lround(place)]);
  samples = SamplesOf(Tensor::FromDoubles(array.type(), each));
}

LoadedArrays ReadInputs(const Graph& graph, const Sources& sources,
                        absl::Span<const ValueId> values, const std::string& new_labels,
                        const DataContext& context) {
  const Need need{Use::kRunning, {values.begin(), values.end()}, new_labels};
  Opened opened = OpenInputs(graph, sources, need, context);
  for (const auto& [name, samples] : opened.samples) opened.arrays[name] = samples->All();
  return {std::move(opened.arrays), std::move(opened.paths)};
}

}  // namespace flatgrad::runtime
