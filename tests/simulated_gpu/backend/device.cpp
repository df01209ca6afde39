// Presents the simulated machine to torch: devices, streams, events, the allocator and random generators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "backend.h"

namespace simgpu {
namespace {

thread_local c10::DeviceIndex current_index = 0;
thread_local Handle current_handles[kDeviceCount] = {};

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  TORCH_CHECK(index < kDeviceCount, "simgpu error: invalid device ordinal");
  return index < 0 ? current_index : index;
}

c10::Device device_at(c10::DeviceIndex index) { return {kDeviceType, resolve(index)}; }

StreamId id_of(const c10::Stream& stream) { return {stream.device_index(), static_cast<Handle>(stream.id())}; }

c10::Stream torch_stream(c10::Device device, Handle handle) {
  return c10::Stream(c10::Stream::UNSAFE, device_at(device.index()), handle);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return device_at(current_index); }
  void setDevice(c10::Device device) const override { current_index = resolve(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return device_at(std::exchange(current_index, resolve(device.index())));
  }

  c10::Stream getStream(c10::Device device) const override {
    return torch_stream(device, current_stream(device).handle);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return torch_stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return torch_stream(device, create_torch_stream(resolve(device.index())));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return torch_stream(stream.device(), std::exchange(current_handles[stream.device_index()], stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize(simgpu::record(id_of(stream)), "stream");
  }
  void synchronizeDevice(c10::DeviceIndex index) const override { synchronize_device(resolve(index)); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = simgpu::record(id_of(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) wait(id_of(stream), *static_cast<Clock*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) synchronize(*static_cast<Clock*>(event), "event");
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  bool queryEvent(void* event) const override { return !event || query(*static_cast<Clock*>(event)); }
  bool queryStream(const c10::Stream& stream) const override { return query(simgpu::record(id_of(stream))); }
  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    return 1000 * (static_cast<Clock*>(second)->seconds - static_cast<Clock*>(first)->seconds);
  }
};

void copy_bytes(const char* name, void* to, const void* from, size_t nbytes) {
  if (nbytes == 0) return;
  const Emulation emulation;
  char* const target = static_cast<char*>(to);
  char* const source = static_cast<char*>(const_cast<void*>(from));
  launch(current_stream(device_at(-1)), name, {{{source, source + nbytes}, false}, {{target, target + nbytes}, true}});
  time_kernel(current_stream(device_at(-1)), name, {2.0 * nbytes});
  if (has_contents(nbytes)) std::memcpy(target, source, nbytes);
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    const c10::Device device = device_at(-1);
    try {
      void* address = nbytes ? simgpu::allocate(current_stream(device), nbytes) : nullptr;
      return {address, address, &deallocate, device};
    } catch (const OutOfMemory& error) {
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { copy_bytes("clone", to, from, nbytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { empty_cache(); }
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_stream(memory.get(), id_of(stream));
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override { reset_accumulated(resolve(index)); }
  void resetPeakStats(c10::DeviceIndex index) override { reset_peaks(resolve(index)); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const Memory memory = memory_of(resolve(index));
    return {memory.free_bytes(), memory.capacity_bytes};
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const Statistics ours = memory_of(resolve(index)).statistics;
    const auto convert = [](const ByPool& figure) {
      const auto stat = [](const Statistic& s) {
        return c10::CachingAllocator::Stat{s.current, s.peak, s.allocated, s.freed};
      };
      return c10::CachingAllocator::StatArray{stat(figure.all), stat(figure.small_pool), stat(figure.large_pool)};
    };
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation = stats.active = convert(ours.allocation);
    stats.segment = convert(ours.segment);
    stats.inactive_split = convert(ours.inactive_split);
    stats.allocated_bytes = convert(ours.allocated_bytes);
    stats.reserved_bytes = convert(ours.reserved_bytes);
    stats.active_bytes = convert(ours.active_bytes);
    stats.inactive_split_bytes = convert(ours.inactive_split_bytes);
    stats.requested_bytes = convert(ours.requested_bytes);
    stats.num_alloc_retries = ours.num_alloc_retries;
    stats.num_ooms = ours.num_ooms;
    stats.num_device_alloc = ours.num_device_alloc;
    stats.num_device_free = ours.num_device_free;
    stats.max_split_size = -1;
    return stats;
  }
};

// Unlike torch's own, it neither rounds sizes up nor caches.
struct PinnedAllocator final : c10::Allocator {
  static void release(void* address) {
    unpin_for_torch(address);
    c10::free_cpu(address);
  }
  c10::DataPtr allocate(size_t nbytes) override {
    void* const address = c10::alloc_cpu(nbytes);
    c10::DataPtr memory(address, address, &release, c10::Device(c10::kCPU));
    TORCH_CHECK(nbytes == 0 || pin_for_torch(address, nbytes), "CUDA error: out of memory");
    return memory;
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};

struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::DeviceIndex index, at::Generator engine = at::detail::createCPUGenerator())
      : GeneratorImpl(device_at(index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), engine(engine) {}

  void set_current_seed(uint64_t seed) override { engine.set_current_seed(seed); }
  uint64_t current_seed() const override { return engine.current_seed(); }
  uint64_t seed() override { return engine.seed(); }
  void set_offset(uint64_t offset) override { engine.set_offset(offset); }
  uint64_t get_offset() const override { return engine.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { engine.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override { return new Generator(device().index(), engine.clone()); }

  at::Generator engine;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const allocator = new PinnedAllocator;
    return allocator;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

// Never destroyed: torch uses them until the process is gone.
[[maybe_unused]] const bool registered = [] {
  c10::impl::DeviceGuardImplRegistrar(kDeviceType, new Guard);
  c10::SetAllocator(kDeviceType, new Allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(kDeviceType);
  return true;
}();

}  // namespace

StreamId current_stream(c10::Device device) {
  const int index = resolve(device.index());
  return {index, current_handles[index]};
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr memory = storage.allocator()->allocate(nbytes);
  if (storage.data()) copy_bytes("resize_", memory.get(), storage.data(), std::min(nbytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(nbytes);
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* generators =
      new at::Generator[kDeviceCount]{at::make_generator<Generator>(0), at::make_generator<Generator>(1)};
  return generators[resolve(index)];
}

at::Generator engine_of(const std::optional<at::Generator>& generator, c10::Device device) {
  const at::Generator& chosen = generator && generator->defined() ? *generator : default_generator(device.index());
  TORCH_CHECK(chosen.device().type() == kDeviceType, "Expected a 'simgpu' device type for generator but found '",
              chosen.device().type(), "'");
  return chosen.get<Generator>()->engine;
}

}  // namespace simgpu
