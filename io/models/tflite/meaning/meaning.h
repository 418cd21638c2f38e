// What a TFLite file says of its inputs and outputs: in its metadata and the labels that are
// attached to it, and in the signature that flatgrad leaves in a file that it writes.
#pragma once

#include <map>

#include "graph/graph.h"
#include "graph/signature.h"
#include "io/models/tflite/file/source.h"

namespace flatgrad::importers::tflite {

// Empty unless flatgrad wrote the file.
Signature StoredSignature(const File& file);

// Adds the scaling of pictures and the names of classes. Entries that are there already stay.
// Metadata that is damaged only keeps the model from taking pictures.
void ReadMetadata(const Source& source, Graph& graph);

// Stores what the file would not show again of the graph's signature. Returns the file's
// attachments, with the labels of the graph's present classes.
std::vector<ZipEntry> WriteMetadata(const Source& source, const Graph& graph, File& file);

}  // namespace flatgrad::importers::tflite
