// The threads that finish asynchronous calls.
//
// Finishing a call runs its future's callbacks and drops its tensors. Both may wait for the GIL, and a
// callback may wait for further calls, so none of it can run on the library's own thread.
//
// Tasks of one lane run in order, one at a time, since callbacks that make collective calls must make them in
// the same order on every rank. A call that a task starts is finished in the next lane, so the task may wait
// for it. A task that waits for a later one of its own lane is overtaken after a moment.
#pragma once

#include <functional>

namespace mixccl::pytorch {

// The lane for a call that this thread starts now.
int next_lane();
bool on_completion_thread();

// From any thread. `task` must not throw, and is destroyed on the thread that ran it.
void post(int lane, std::function<void()> task);

// Waits for all posted tasks. Later ones are neither run nor destroyed. The caller must not hold the GIL.
void stop_completions();

}  // namespace mixccl::pytorch
