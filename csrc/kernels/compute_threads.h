// The process's threads for arithmetic. They start when first needed and sleep when idle, since a
// spinning one would take the core that the disk's checksums need. A forked child starts its own.
#pragma once

#include <cstddef>
#include <functional>

namespace offloadctl {

// Runs `task` for each index below `task_count`, on the calling thread and up to `thread_count - 1`
// others. Callers take turns. A task must not throw or allocate: see Note [Workers do not allocate].
void run_in_parallel(size_t task_count, size_t thread_count, const std::function<void(size_t)>& task);

// Joins the threads. Later work starts them again.
void stop_compute_threads();

}  // namespace offloadctl
