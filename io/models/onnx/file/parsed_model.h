// An ONNX file as protobuf objects, whose large tensors stay in the file until they are decoded.
#pragma once

#include <onnx/onnx_pb.h>

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/tensor.h"
#include "io/files/allowance.h"
#include "io/files/external_data.h"

namespace flatgrad::importers::onnx_format {

// Everything here refuses (refusal.h) what is damaged. A type that has no dtype is Unsupported.
class ParsedModel {
 public:
  ParsedModel(const InputFile& file, std::string folder);

  onnx::ModelProto& proto() { return *proto_; }
  // For the tensors that take more room than they do in the files: sparse ones, those that share
  // their bytes, and tables that are filled from lists.
  Allowance& tensor_allowance() { return tensor_allowance_; }

  // The elements of a tensor of this model, in any encoding.
  Tensor Decode(const onnx::TensorProto& tensor);
  Tensor Decode(const onnx::SparseTensorProto& sparse);
  // The bytes of a tensor whose elements have under 8 bits.
  Tensor DecodePacked(const onnx::TensorProto& tensor);

  // Whether `tensor` does not hold its elements itself, because they stayed in this file or are in
  // another.
  bool LiesElsewhere(const onnx::TensorProto& tensor) { return FindElsewhere(tensor).has_value(); }
  // Reads those elements; nullopt if there are none.
  std::optional<SharedBytes> BytesElsewhere(const onnx::TensorProto& tensor);

 private:
  void ParseGraph(const InputFile& bytes, onnx::GraphProto& graph);
  void ParseNode(const InputFile& bytes, onnx::NodeProto& node);
  void ParseTensor(const InputFile& bytes, onnx::TensorProto& tensor);
  void ReadInitializers(size_t file_bytes);
  Tensor DecodeAs(const TensorType& type, const onnx::TensorProto& tensor);
  std::optional<InputFile> FindElsewhere(const onnx::TensorProto& tensor);
  InputFile ExternalBytes(const onnx::TensorProto& tensor);

  ExternalData external_;
  Allowance tensor_allowance_;
  google::protobuf::Arena arena_;
  onnx::ModelProto* proto_;
  absl::flat_hash_map<const onnx::TensorProto*, InputFile> left_in_place_;
  absl::flat_hash_map<const onnx::TensorProto*, SharedBytes> read_ahead_;
};

}  // namespace flatgrad::importers::onnx_format
