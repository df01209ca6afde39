// The stand-in for libcuda: cuda.h's entry points and error codes, with its rules enforced.
#include "machine.h"

using namespace simgpu;

namespace {

enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotReady = 600,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
};

enum Attribute : int {
  kIntegrated = 18,
  kCanMapHostMemory = 19,
  kAsyncEngineCount = 40,
  kUnifiedAddressing = 41,
  kHostRegisterSupported = 99,
};

constexpr unsigned kStreamNonBlocking = 1, kRegisterPortable = 1;
constexpr Handle kLegacyStream = 1, kFirstContext = 0x100;

// Without the virtual clock, an event that nobody waits for completes after this many queries, so that polling ends.
constexpr int kPollsUntilReady = 8;

thread_local std::vector<int> context_stack;

struct BrokenRule {
  Result result;
  const char* reason;
};

void require(bool holds, Result result, const char* reason) {
  if (!holds) throw BrokenRule{result, reason};
}

template <typename Body>
Result call(const char* function, Body body) {
  Machine& m = machine();
  const Entry entry;
  try {
    require(!m.forked, kNotInitialized, "called after fork");
    require(m.initialised || function == std::string("cuInit"), kNotInitialized, "called before cuInit");
    return body(m);
  } catch (const BrokenRule& broken) {
    report_violation(std::string(function) + ": " + broken.reason);
    return broken.result;
  }
}

Device& checked_device(int ordinal) {
  require(0 <= ordinal && ordinal < kDeviceCount, kInvalidDevice, "no such device");
  return machine().devices[ordinal];
}

int current_device() {
  require(!context_stack.empty(), kInvalidContext, "no context is current on this thread");
  const int device = context_stack.back();
  require(machine().devices[device].context_retains > 0, kInvalidContext, "the current context was released");
  return device;
}

Stream& checked_stream(Handle handle) {
  const int device = current_device();
  if (handle == 0 || handle == kLegacyStream) return stream_of({device, 0});
  require(machine().streams.contains(handle), kInvalidHandle, "no such stream");
  Stream& stream = stream_of({device, handle});
  require(stream.device == device, kInvalidHandle, "the stream belongs to another context");
  return stream;
}

Event& checked_event(Handle handle) {
  current_device();
  require(machine().events.contains(handle), kInvalidHandle, "no such event");
  return machine().events.at(handle);
}

Span span_at(uintptr_t address, size_t nbytes) {
  return {reinterpret_cast<char*>(address), reinterpret_cast<char*>(address + nbytes)};
}

const Registration* registration_overlapping(Span span) {
  auto& registrations = machine().registrations;
  auto after = registrations.lower_bound(span.end);
  if (after == registrations.begin()) return nullptr;
  const Registration& last = (--after)->second;
  return last.span.overlaps(span) ? &last : nullptr;
}

Result copy(bool is_upload, Span host, Span device, Handle stream_handle) {
  Stream& stream = checked_stream(stream_handle);
  if (host.size() == 0) return kSuccess;
  require(host.begin, kInvalidValue, "the host address is null");
  const Block* block = block_holding(device);
  require(block, kInvalidValue, "the device range is not inside one live allocation");
  require(block->segment->device == stream.device, kInvalidValue, "the device range belongs to another context");
  const Registration* pinned = registration_overlapping(host);
  require(!pinned || pinned->span.contains(host), kInvalidValue, "the host range spans a registration's edge");
  const bool is_pageable = !pinned || (!pinned->portable && pinned->device != stream.device);
  machine().totals.pageable_copies += is_pageable;
  enqueue_copy(stream, is_upload, host, device, is_pageable);
  return kSuccess;
}

bool pin(const Registration& registration) {
  Machine& m = machine();
  const int64_t nbytes = registration.span.size();
  if (nbytes > m.pinning_budget_bytes - m.pinned_bytes) return false;
  m.pinned_bytes += nbytes;
  m.registrations.emplace(registration.span.begin, registration);
  return true;
}

std::optional<Span> unpin(char* address) {
  const auto registration = machine().registrations.extract(address);
  if (registration.empty()) return std::nullopt;
  machine().pinned_bytes -= registration.mapped().span.size();
  return registration.mapped().span;
}

}  // namespace

bool simgpu::is_pinned(const void* address) {
  const std::lock_guard lock(machine().mutex);
  return registration_overlapping(span_at(reinterpret_cast<uintptr_t>(address), 1));
}

bool simgpu::pin_for_torch(void* address, size_t nbytes) {
  const std::lock_guard lock(machine().mutex);
  return pin({span_at(reinterpret_cast<uintptr_t>(address), nbytes), 0, true, true});
}

void simgpu::unpin_for_torch(void* address) {
  const std::lock_guard lock(machine().mutex);
  unpin(static_cast<char*>(address));
}

extern "C" {

int cuInit(unsigned flags) {
  return call(__func__, [&](Machine& m) {
    require(flags == 0, kInvalidValue, "flags must be 0");
    m.initialised = true;
    return kSuccess;
  });
}

int cuGetErrorName(int result, const char** name) {
  static const std::map<int, const char*> names = {
      {kSuccess, "CUDA_SUCCESS"},
      {kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
      {kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
      {kNotInitialized, "CUDA_ERROR_NOT_INITIALIZED"},
      {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
      {kInvalidContext, "CUDA_ERROR_INVALID_CONTEXT"},
      {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
      {kIllegalState, "CUDA_ERROR_ILLEGAL_STATE"},
      {kNotReady, "CUDA_ERROR_NOT_READY"},
      {kAlreadyRegistered, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"},
      {kNotRegistered, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"},
  };
  *name = names.contains(result) ? names.at(result) : nullptr;
  return *name ? kSuccess : kInvalidValue;
}

int cuDeviceGet(int* device, int ordinal) {
  return call(__func__, [&](Machine&) {
    checked_device(ordinal);
    *device = ordinal;
    return kSuccess;
  });
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return call(__func__, [&](Machine& m) {
    checked_device(device);
    const std::map<int, int> values = {{kIntegrated, m.integrated}, {kCanMapHostMemory, 1}, {kAsyncEngineCount, 2},
                                       {kUnifiedAddressing, 1}, {kHostRegisterSupported, 1}};
    require(values.contains(attribute), kInvalidValue, "the attribute is not simulated");
    *value = values.at(attribute);
    return kSuccess;
  });
}

int cuDevicePrimaryCtxRetain(Handle* context, int device) {
  return call(__func__, [&](Machine&) {
    ++checked_device(device).context_retains;
    *context = kFirstContext + device;
    return kSuccess;
  });
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  return call(__func__, [&](Machine& m) {
    require(checked_device(device).context_retains > 0, kInvalidContext, "released more often than retained");
    --m.devices[device].context_retains;
    return kSuccess;
  });
}

int cuCtxPushCurrent_v2(Handle context) {
  return call(__func__, [&](Machine& m) {
    const Handle device = context - kFirstContext;
    require(device < kDeviceCount && m.devices[device].context_retains > 0, kInvalidContext, "not a retained context");
    context_stack.push_back(device);
    return kSuccess;
  });
}

int cuCtxPopCurrent_v2(Handle* context) {
  return call(__func__, [&](Machine&) {
    require(!context_stack.empty(), kInvalidContext, "no context is current on this thread");
    if (context) *context = kFirstContext + context_stack.back();
    context_stack.pop_back();
    return kSuccess;
  });
}

int cuStreamCreate(Handle* stream, unsigned flags) {
  return call(__func__, [&](Machine&) {
    require(flags <= kStreamNonBlocking, kInvalidValue, "unknown flags");
    *stream = create_stream(current_device(), flags != kStreamNonBlocking);
    return kSuccess;
  });
}

int cuStreamDestroy_v2(Handle handle) {
  return call(__func__, [&](Machine& m) {
    const Stream& stream = checked_stream(handle);
    require(!stream.belongs_to_torch, kInvalidHandle, "the stream belongs to torch");
    m.devices[stream.device].destroyed_streams.join(stream.clock);
    m.slots[stream.slot].in_use = false;
    m.streams.erase(handle);
    return kSuccess;
  });
}

int cuStreamSynchronize(Handle stream) {
  return call(__func__, [&](Machine&) {
    host_waits_for(catch_up(checked_stream(stream)), "stream");
    return kSuccess;
  });
}

// As in CUDA, the event may belong to another context.
int cuStreamWaitEvent(Handle stream, Handle event, unsigned flags) {
  return call(__func__, [&](Machine&) {
    require(flags == 0, kInvalidValue, "flags must be 0");
    spend(machine().rates.call_seconds);
    checked_stream(stream).clock.join(checked_event(event).clock);
    return kSuccess;
  });
}

int cuEventCreate(Handle* event, unsigned /*flags*/) {
  return call(__func__, [&](Machine& m) {
    m.events.emplace(m.next_handle, Event{current_device()});
    *event = m.next_handle++;
    return kSuccess;
  });
}

int cuEventDestroy_v2(Handle event) {
  return call(__func__, [&](Machine& m) {
    checked_event(event);
    m.events.erase(event);
    return kSuccess;
  });
}

int cuEventRecord(Handle event_handle, Handle stream_handle) {
  return call(__func__, [&](Machine&) {
    Stream& stream = checked_stream(stream_handle);
    Event& event = checked_event(event_handle);
    require(event.device == stream.device, kInvalidHandle, "the event belongs to another context");
    spend(machine().rates.call_seconds);
    event = {event.device, catch_up(stream)};
    return kSuccess;
  });
}

int cuEventQuery(Handle handle) {
  return call(__func__, [&](Machine& m) {
    Event& event = checked_event(handle);
    spend(m.rates.call_seconds);
    const bool is_ready = is_timed() ? has_passed(event.clock)
                                     : m.host.covers(event.clock) || ++event.polls >= kPollsUntilReady;
    if (!is_ready) return kNotReady;
    host_waits_for(event.clock, "query");
    return kSuccess;
  });
}

int cuEventSynchronize(Handle event) {
  return call(__func__, [&](Machine&) {
    host_waits_for(checked_event(event).clock, "event");
    return kSuccess;
  });
}

int cuMemHostRegister_v2(uintptr_t address, size_t nbytes, unsigned flags) {
  return call(__func__, [&](Machine& m) {
    const int device = current_device();
    const Span span = span_at(address, nbytes);
    require(address && nbytes, kInvalidValue, "the range is empty");
    require(!registration_overlapping(span), kAlreadyRegistered, "the range is already registered");
    ++m.totals.registrations;
    if (m.refuses_pinning || !pin({span, device, (flags & kRegisterPortable) != 0})) return kOutOfMemory;
    compute_on_host("pinning", nbytes / m.rates.pinning);
    return kSuccess;
  });
}

int cuMemHostUnregister(char* address) {
  return call(__func__, [&](Machine& m) {
    current_device();
    const std::optional<Span> span = unpin(address);
    require(span.has_value(), kNotRegistered, "the address is not the base of a registration");
    // The caller is about to unmap the range, so it is drained and forgotten even when the call fails.
    Clock in_flight;
    for (const Copy& copy : m.copies) {
      if (copy.host.overlaps(*span)) in_flight.join(copy.clock);
    }
    const bool was_idle = m.host.covers(in_flight);
    host_waits_for(in_flight, "unpinning");
    require(was_idle, kIllegalState, "a copy on the range is in flight");
    return kSuccess;
  });
}

int cuMemcpyHtoDAsync_v2(uintptr_t device, uintptr_t host, size_t nbytes, Handle stream) {
  return call(__func__, [&](Machine&) { return copy(true, span_at(host, nbytes), span_at(device, nbytes), stream); });
}

int cuMemcpyDtoHAsync_v2(uintptr_t host, uintptr_t device, size_t nbytes, Handle stream) {
  return call(__func__, [&](Machine&) { return copy(false, span_at(host, nbytes), span_at(device, nbytes), stream); });
}

}  // extern "C"
