// Decides how pictures become one of a model's inputs. Internal; a misfit is refused (refusal.h).
//
// The user's options come first, then what training stored, then what was published beside the
// model, then the model's own scaling of its input, and last a guess.
#pragma once

#include "io/data/samples/pictures.h"
#include "io/data/task/task.h"

namespace flatgrad::runtime {

// The shape of one sample, as far as that is known without pictures.
Shape PictureShapeFor(const Slot& slot, const Preparation& preparation, const DataOptions& options);

// Only if it `learns` may the scaling depend on `files`.
PictureInput PictureInputFor(const Slot& slot, const Preparation& preparation,
                             const DataOptions& options, absl::Span<const PictureFile> files,
                             bool learns, Warnings& warnings);

}  // namespace flatgrad::runtime
