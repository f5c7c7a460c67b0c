#pragma once

namespace mixccl::pytorch {

// Lets conjugate and negative views reach this backend as they are. Call it once.
//
// The schemas of c10d's operators do not say which tensors they write. So the dispatcher replaces such views
// with copies, and a result that is meant for one would be lost without a word. Other backends keep getting
// the copies.
void pass_views_to_backend();

}  // namespace mixccl::pytorch
