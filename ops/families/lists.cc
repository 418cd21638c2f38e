// Lists of tensors, for ONNX's sequences and TensorFlow's tensor arrays.
#include "ops/language/registry.h"
#include "ops/support/indexing.h"
#include "ops/support/list.h"

namespace flatgrad::ops {
namespace {

Exprs CreateList(const Call& call) {
  List list(call.tracer(), call.DTypeAttr("dtype"));
  if (call[0]) list.Resize(call[0].ReadInt());
  return list.Values();
}

Exprs ListOf(const Call& call) {
  List list(call.tracer(), call[0].dtype());
  for (const Expr x : call.inputs()) list.Insert(list.size(), x);
  return list.Values();
}

Exprs UnstackList(const Call& call) {
  const Expr rows = MoveAxis(call[0], call.Int("axis"), 0);
  List list(call.tracer(), rows.dtype());
  list.Resize(rows.dim(0));
  list.WriteRows(Iota(list.size()), rows);
  return list.Values();
}

Exprs SplitList(const Call& call) {
  const Expr x = call[0];
  const int axis = x.Axis(call.Int("axis"));
  List list(call.tracer(), x.dtype());
  if (call[1] && call[1].rank() > 0) {
    const Ints sizes = call[1].ReadInts();
    if (sizes.empty() && x.dim(axis) == 0) return list.Values();
    for (const Expr piece : Split(x, axis, sizes)) list.Insert(list.size(), piece);
    return list.Values();
  }
  const int64_t size = call[1] ? call[1].ReadInt() : 1;
  if (size == 1 && !call.Bool("keep_dims")) return UnstackList(call);
  Require(size > 0, "the size of a piece must be positive, but is ", size);
  list.Resize(x.dim(axis) / size);
  const int64_t covered = list.size() * size;
  if (covered > 0) {
    Shape shape = WithSize(x.shape(), axis, size);
    shape.insert(shape.begin() + axis, list.size());
    list.WriteRows(Iota(list.size()),
                   MoveAxis(Reshape(Slice(x, axis, 0, covered), shape), axis, 0));
  }
  if (covered < x.dim(axis))
    list.Insert(list.size(), Slice(x, axis, covered, x.dim(axis) - covered));
  return list.Values();
}

Exprs WriteList(const Call& call) {
  List list(call[0], call[1]);
  list.WriteRows({call[2].ReadInt()}, ExpandDims(call[3], 0));
  return list.Values();
}

Exprs ScatterList(const Call& call) {
  List list(call[0], call[1]);
  list.WriteRows(call[2].ReadInts(), call[3]);
  return list.Values();
}

Exprs InsertList(const Call& call) {
  List list(call[0], call[1]);
  list.Insert(call[3] ? call[3].ReadInt() : list.size(), call[2]);
  return list.Values();
}

Exprs EraseList(const Call& call) {
  List list(call[0], call[1]);
  list.Erase(call[2] ? call[2].ReadInt() : -1);
  return list.Values();
}

// Where all items have one shape the indices are not read, so one plan serves them all.
Expr Pick(const Call& call, Expr indices) {
  const List list(call[0], call[1]);
  if (!indices.IsConstant() && list.size() > 0) {
    const absl::StatusOr<Expr> rows = Guarded([&] { return list.Stack(Iota(list.size())); });
    if (rows.ok()) return Gather(*rows, indices, 0);
  }
  return list.Stack(indices.ReadInts());
}

Expr ReadList(const Call& call) {
  return Squeeze(Pick(call, ExpandDims(AsScalar(call[2], "the index"), 0)), 0);
}

Expr GatherList(const Call& call) { return Pick(call, Reshape(call[2], {call[2].size()})); }

Expr StackList(const Call& call) {
  const List list(call[0], call[1]);
  const Expr rows = list.Stack(Iota(list.size()));
  return list.size() == 0 ? rows : MoveAxis(rows, 0, call.Int("axis"));
}

Op GivingList(Op op) {
  op.outputs = {"items", "shapes"};
  return MovingData(std::move(op));
}

Op TakingList(Op op) {
  op.inputs.insert(op.inputs.begin(), {Untyped("items"), Index("shapes")});
  return MovingData(std::move(op));
}

}  // namespace

void AddListsOps(OpRegistry& registry) {
  registry.Add(GivingList({
      .name = "create_list",
      .doc = "A list of `size` unwritten places, or of none. A list is two values: its items' "
             "elements end to end, and a table with each item's rank and sizes.",
      .inputs = {Optional(Index("size"))},
      .attrs = {{"dtype", kFloat32}},
      .no_gradient = true,
      .expand = CreateList,
      .samples = {R"(int32[]{2} dtype="int8" -> int8[0] int64[2,1]{-1,-1})"},
      .rejects = {{"int64[]{-1}", "not -1"}},
  }));
  registry.Add(GivingList({
      .name = "list_of",
      .doc = "The list of its inputs.",
      .inputs = {Many("x")},
      .expand = ListOf,
      .samples = {"[2]{1,2} []{3} [0,2] -> [3]{1,2,3} int64[3,3]{1,2,0,0,0,0,2,0,2}"},
  }));
  registry.Add(GivingList({
      .name = "unstack_list",
      .doc = "The list of x's slices along an axis, which they lose.",
      .inputs = {"x"},
      .attrs = {{"axis", 0}},
      .expand = UnstackList,
      .samples = {"[2,2]{1,2,3,4} axis=1 -> [4]{1,3,2,4} int64[2,2]{1,2,1,2}", "[0,3]"},
  }));
  registry.Add(GivingList({
      .name = "split_list",
      .doc = "The list of x's pieces along an axis. `sizes` has each one's size, or is a scalar "
             "with that of all but the last, 1 by default. Without keep_dims, pieces of the scalar "
             "size 1 lose the axis.",
      .inputs = {"x", Optional(Index("sizes"))},
      .attrs = {{"axis", 0}, {"keep_dims", true}},
      .expand = SplitList,
      .samples =
          {"[3]{1,2,3} int64[2]{1,2} -> [3]{1,2,3} int64[2,2]{1,1,1,2}",
           "[2,3]{1,2,3,4,5,6} int64[]{2} axis=-1 -> [6]{1,2,4,5,3,6} int64[2,3]{2,2,2,2,2,1}",
           "[3,2]", "[2]{1,2} int64[]{1} keep_dims=false -> [2]{1,2} int64[2,1]{0,0}"},
      .rejects = {{"[3] int64[]{0}", "positive"}},
  }));
  registry.Add(TakingList(GivingList({
      .name = "write_list",
      .doc = "The list with x at a place, which it grows to reach. Here and in the other list ops, "
             "a negative index counts from the end.",
      .inputs = {Index("index"), Untyped("x")},
      .expand = WriteList,
      .samples = {"[1]{1} int64[1,1]{0} int64[]{2} [2]{5,6} -> [3]{1,5,6} int64[3,2]{0,0,-1,0,1,2}",
                  "[2]{1,2} int64[2,1]{0,0} int64[]{-2} []{7} -> [2]{7,2} <- [2]{0,1} _ _ []{1}"},
      .rejects = {{"[1] int64[1,1]{0} int64[]{1} int8[2]", "but is given int8"},
                  {"[2] int64[1,1]{0} int64[]{1} [2]", "two halves"},
                  {"[1] int64[1,1]{0} int64[]{16777216} []", "limit of 16777216 places"}},
  })));
  registry.Add(TakingList(GivingList({
      .name = "scatter_list",
      .doc = "The list with each row written at its index.",
      .inputs = {Index("indices"), Untyped("rows")},
      .expand = ScatterList,
      .samples =
          {"[0] int64[0,1] int64[2]{1,0} [2,2]{1,2,3,4} -> [4]{3,4,1,2} int64[2,2]{1,2,1,2}"},
      .rejects = {{"[0] int64[0,1] int64[1]{0} [2,2]", "1 indices"}},
  })));
  registry.Add(TakingList(GivingList({
      .name = "insert_list",
      .doc = "The list with x before a place, or at the end.",
      .inputs = {Untyped("x"), Optional(Index("index"))},
      .expand = InsertList,
      .samples = {"[2]{1,2} int64[2,1]{0,0} []{7} -> [3]{1,2,7} int64[3,1]{0,0,0}",
                  "[2]{1,2} int64[2,1]{0,0} []{7} int64[]{-1} -> [3]{1,7,2}"},
      .rejects = {{"[1] int64[1,1]{0} [] int64[]{2}", "index 2 is out of range for a list of 1"}},
  })));
  registry.Add(TakingList(GivingList({
      .name = "erase_list",
      .doc = "The list without an item, by default its last.",
      .inputs = {Optional(Index("index"))},
      .expand = EraseList,
      .samples = {"[3]{1,2,3} int64[2,2]{1,2,0,0} -> [2]{1,2} int64[1,2]{1,2}",
                  "[3]{1,2,3} int64[2,2]{1,2,0,0} int64[]{0} -> [1]{3} int64[1,1]{0}"},
      .rejects = {{"[0] int64[0,1]", "a list of 0"}},
  })));
  registry.Add(GivingList(TakingList({
      .name = "clone_list",
      .doc = "The same list, since no op changes one in place.",
      .expand = [](const Call& call) { return List(call[0], call[1]).Values(); },
      .samples = {"[3]{1,2,3} int64[2,2]{1,2,0,0} -> [3]{1,2,3} int64[2,2]{1,2,0,0}"},
  })));
  registry.Add(TakingList({
      .name = "read_list",
      .doc = "One item of a list.",
      .inputs = {Index("index")},
      .expand = ReadList,
      .samples = {"[3]{1,2,3} int64[2,2]{0,0,1,2} int64[]{1} -> [2]{2,3} <- [3]{0,1,1}",
                  "[4]{1,2,3,4} int64[2,2]{1,2,1,2} int64[1]{-2} -> [2]{1,2}"},
      .rejects = {{"[0] int64[1,1]{-1} int64[]{0}", "never written"}},
  }));
  registry.Add(TakingList({
      .name = "gather_list",
      .synonyms = {"pick_list"},
      .doc = "Some items of a list, stacked on a new first axis.",
      .inputs = {Index("indices")},
      .expand = GatherList,
      .samples = {"[3]{1,2,3} int64[3,1]{0,0,0} int32[3]{2,0,2} -> [3]{3,1,3} <- [3]{1,0,2}"},
      .rejects = {{"[3] int64[2,2]{0,0,1,2} int64[2]{0,1}", "cannot be stacked"}},
  }));
  registry.Add(TakingList({
      .name = "stack_list",
      .doc = "All items of a list, stacked on a new axis.",
      .attrs = {{"axis", 0}},
      .expand = StackList,
      .samples = {"[4]{1,2,3,4} int64[2,2]{1,2,1,2} axis=-1 -> [2,2]{1,3,2,4}"},
  }));
  registry.Add(TakingList({
      .name = "concat_list",
      .doc = "All items of a list, joined along an axis.",
      .attrs = {{"axis", 0}},
      .expand =
          [](const Call& call) { return List(call[0], call[1]).Concatenated(call.Int("axis")); },
      .samples = {"[8]{1,2,3,4,5,6,7,8} int64[3,3]{2,2,1,2,2,1,2,2,2} axis=1 "
                  "-> [2,4]{1,3,5,6,2,4,7,8}"},
  }));
  registry.Add(TakingList({
      .name = "size_list",
      .doc = "How many places a list has, as an int64 scalar.",
      .no_gradient = true,
      .expand = [](Expr /*items*/, Expr shapes) { return IntConstant(shapes, shapes.dim(0)); },
      .samples = {"[1] int64[2,1]{-1,0} -> int64[]{2}"},
  }));
}

}  // namespace flatgrad::ops
