// Small files that ask the reader for much time or memory, or contradict themselves.
#include "tests/io/models/onnx/models.h"

namespace flatgrad {
namespace {

using onnx::AttributeProto;

TEST(HostileOnnx, ABrokenFieldIsNamed) {
  const auto ending_in = [](const std::string& bytes) {
    return ReadGraph(SharedBytes::Own(NewModel().SerializeAsString() + bytes)).status();
  };
  // A tag is eight times the field's number, plus 0 for a varint, 1 for eight bytes, 2 for a length
  // and its bytes, or 5 for four bytes.
  ExpectRefusal(ending_in("\x08" + std::string(9, '\xFF')), {"needs 1 bytes, but 0 are left"});
  ExpectRefusal(ending_in("\x08" + std::string(10, '\xFF')), {"longer than 10 bytes"});
  ExpectRefusal(ending_in("\x09xyz"), {"needs 8 bytes, but 3 are left"});
  ExpectRefusal(ending_in("\x0Dxyz"), {"needs 4 bytes, but 3 are left"});
  ExpectRefusal(ending_in("\x12\x80\x80\x80\x80\x10xy"), {"needs 4294967296 bytes, but 2 are"});
  ExpectRefusal(ending_in("\x0Bxyz"), {"11 is no field's tag"});
  ExpectRefusal(ending_in("\x05wxyz"), {"5 is no field's tag"});
}

TEST(HostileOnnx, SparseTensorsShareOneLimit) {
  onnx::ModelProto model = NewModel();
  for (const auto& [name, size] : {std::pair("a", 1 << 20), std::pair("b", 1 << 28)}) {
    onnx::SparseTensorProto& sparse = *model.mutable_graph()->add_sparse_initializer();
    sparse.add_dims(size);
    sparse.mutable_values()->set_name(name);
    sparse.mutable_values()->set_data_type(TensorProto::FLOAT);
    sparse.mutable_values()->add_dims(0);
  }
  ExpectRefusal(Read(model).status(), {"initializer \"b\"", "tensors expand to more than"});
}

TEST(HostileOnnx, TensorsMayNotRepeatOneFileWithoutEnd) {
  constexpr int kBytes = 1 << 22;
  const ScratchFolder folder;
  folder.Write("w", std::string(kBytes, '\1'));
  onnx::ModelProto model = NewModel();
  const auto load_with = [&](int count) {
    for (int index = model.graph().initializer_size(); index < count; ++index) {
      MakeExternal(AddTensor(model, absl::StrCat("w", index), {kBytes}, TensorProto::UINT8),
                   {{"location", "." + std::string(index + 1, '/') + "w"}});
    }
    return LoadGraph(folder.Write("m.onnx", model.SerializeAsString())).status();
  };
  EXPECT_TRUE(load_with(10).ok());
  ExpectRefusal(load_with(300), {"tensors expand to more than"});
}

TEST(HostileOnnx, ANodeHasFewAttributesAndEachOnce) {
  onnx::ModelProto model = NewModel();
  onnx::NodeProto& node = AddNode(model, "If", {"c"}, {"y"});
  for (int copy = 0; copy < 2; ++copy) AddAttribute(node, "then_branch", AttributeProto::GRAPH);
  ExpectRefusal(Read(model).status(), {"\"then_branch\" is given twice"});
  for (int index = 0; index < 300; ++index) SetInt(node, absl::StrCat(index), 0);
  ExpectRefusal(Read(model).status(), {"node \"y\" has 302 attributes"});
}

TEST(HostileOnnx, AListIsNoScalarConstant) {
  for (const std::string name : {"value_int", "value_float"}) {
    onnx::ModelProto model = NewModel();
    AttributeProto& list =
        AddAttribute(AddNode(model, "Constant", {}, {"y"}), name, AttributeProto::INTS);
    for (const int item : {1, 2}) list.add_ints(item);
    ExpectRefusal(Read(model).status(), {"node \"y\"", "[1,2]"});
  }
}

TEST(HostileOnnx, ALongNameIsNotCopiedWithoutEnd) {
  onnx::ModelProto model = NewModel();
  onnx::FunctionProto& function = *model.add_functions();
  function.set_name("F");
  function.add_input("a");
  onnx::NodeProto& call = AddNode(model, "F", {"x"}, {});
  call.set_name(std::string(1 << 20, 'n'));
  for (int index = 0; index < 1000; ++index) {
    function.add_output("a");
    call.add_output(absl::StrCat("y", index));
  }
  ExpectRefusal(Read(model).status(), {"names and attributes expand to more than"});
}

}  // namespace
}  // namespace flatgrad
