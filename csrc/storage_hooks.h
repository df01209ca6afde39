// What offloadctl/tensors/seal.py points torch's StorageImpl at. Neither needs torch's headers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace offloadctl {

// Stands for c10::StorageExtraMeta, whose first member is the text of the error.
struct StorageExtraMeta {
  std::optional<std::string> access_error;
  char later_members[256] = {};  // empty optionals
};

// Never freed, because a storage may point at it until the process ends.
inline uintptr_t new_access_error(std::string text) {
  return reinterpret_cast<uintptr_t>(new StorageExtraMeta{std::move(text)});
}

// A c10::MaterializeFn. Torch clears it after its first call, which is all that is wanted of it.
inline void materialize_nothing(void*) {}

}  // namespace offloadctl
