// The metadata_props of graphs, nodes and values, which libonnx 1.12 does not know.
#pragma once

#include <onnx/onnx_pb.h>

#include <string>

#include "absl/container/flat_hash_map.h"

namespace flatgrad::importers::onnx_format {

using Properties = absl::flat_hash_map<std::string, std::string>;

// These refuse (refusal.h) an entry that is damaged.
Properties PropertiesOf(const onnx::GraphProto& graph);
Properties PropertiesOf(const onnx::NodeProto& node);
Properties PropertiesOf(const onnx::ValueInfoProto& value);

void AddProperty(onnx::NodeProto& node, const std::string& key, const std::string& value);

// The keys for a node's origin in the files that flatgrad makes.
inline constexpr char kModuleKey[] = "flatgrad.module";
inline constexpr char kSourceKey[] = "flatgrad.source";
inline constexpr char kCodeKey[] = "flatgrad.code";

}  // namespace flatgrad::importers::onnx_format
