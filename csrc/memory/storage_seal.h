// Sets fields of a c10::StorageImpl, at offsets that offloadctl/tensors/seal.py has found and tried.
// It needs none of torch's headers. Callers hold the GIL, so no change is ever seen half made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace offloadctl {

// Stands for c10::StorageExtraMeta, whose first member is the text of the error.
struct StorageExtraMeta {
  std::optional<std::string> access_error;
  char later_members[256] = {};  // empty optionals
};

// An offset of 0 means that this torch lacks the field.
struct StorageLayout {
  size_t resizable;
  size_t checks_reads;    // has_immutable_data_ptr_check_
  size_t checks_writes;   // has_mutable_data_ptr_check_, which may stay set
  size_t refuses_writes;  // throw_on_mutable_data_ptr_
  size_t refuses_all;     // throw_on_immutable_data_ptr_
  size_t materializer;    // materialize_fn_
  size_t extra_meta;
  StorageExtraMeta* error;  // never freed, because a storage may point at it until the process ends
};

class StorageSeal {
 public:
  StorageSeal(uintptr_t storage, const StorageLayout& layout) : storage_(storage), layout_(layout) {}

  uintptr_t storage() const { return storage_; }

  void set_resizable(bool is_resizable) { field<bool>(layout_.resizable) = is_resizable; }

  void set(bool is_set, bool lets_readers_in) {
    auto& meta = field<StorageExtraMeta*>(layout_.extra_meta);
    if (!is_set && meta != layout_.error) return;
    if (meta != layout_.error) own_meta_ = meta;
    // Other threads may be in torch without the GIL: they must never find a check without its reason.
    const bool refuses_all = is_set && !lets_readers_in;
    if (layout_.checks_reads && !refuses_all) field<bool>(layout_.checks_reads) = false;
    meta = is_set ? layout_.error : own_meta_;
    field<bool>(layout_.refuses_writes) = is_set;
    field<bool>(layout_.refuses_all) = refuses_all;
    field<bool>(layout_.checks_writes) = true;
    if (layout_.checks_reads && refuses_all) field<bool>(layout_.checks_reads) = true;
  }

  // Torch calls a materializer, and clears it, at the first request for a writable address.
  void watch() {
    if (!layout_.materializer || field<Materializer>(layout_.materializer)) return;
    field<Materializer>(layout_.materializer) = do_nothing;
    field<bool>(layout_.checks_writes) = true;
  }

  bool stop_watching() {
    if (!layout_.materializer || field<Materializer>(layout_.materializer) != do_nothing) return true;
    field<Materializer>(layout_.materializer) = nullptr;
    return false;
  }

 private:
  using Materializer = void (*)(void*);
  static void do_nothing(void*) {}

  template <typename T>
  volatile T& field(size_t offset) const {
    return *reinterpret_cast<volatile T*>(storage_ + offset);
  }

  uintptr_t storage_;
  StorageLayout layout_;
  StorageExtraMeta* own_meta_ = nullptr;
};

}  // namespace offloadctl
