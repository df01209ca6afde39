// The part of the CUDA driver API that we use, declared here so that building needs no toolkit.
// tests/native/test_cuda_declarations.py checks all of it against NVIDIA's cuda.h.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUevent_st;
struct CUstream_st;

namespace offloadctl::cuda {

using Result = int;
using Device = int;
using DeviceAddress = unsigned long long;
using Context = CUctx_st*;
using Event = CUevent_st*;
using Stream = CUstream_st*;

constexpr Result kSuccess = 0;
constexpr Result kNotReady = 600;
constexpr int kHostRegisterSupported = 99;
constexpr unsigned kHostRegisterPortable = 1;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventBlockingSync = 1;
constexpr unsigned kEventDisableTiming = 2;

// These are the exported symbols. Where there is a _v2, the bare name is an obsolete ABI.
#define OFFLOADCTL_CUDA_FUNCTIONS(X)                                    \
  X(cuInit, (unsigned))                                                 \
  X(cuGetErrorName, (Result, const char**))                             \
  X(cuDeviceGet, (Device*, int))                                        \
  X(cuDeviceGetAttribute, (int*, int, Device))                          \
  X(cuDevicePrimaryCtxRetain, (Context*, Device))                       \
  X(cuDevicePrimaryCtxRelease_v2, (Device))                             \
  X(cuCtxPushCurrent_v2, (Context))                                     \
  X(cuCtxPopCurrent_v2, (Context*))                                     \
  X(cuStreamCreate, (Stream*, unsigned))                                \
  X(cuStreamDestroy_v2, (Stream))                                       \
  X(cuStreamSynchronize, (Stream))                                      \
  X(cuStreamWaitEvent, (Stream, Event, unsigned))                       \
  X(cuEventCreate, (Event*, unsigned))                                  \
  X(cuEventDestroy_v2, (Event))                                         \
  X(cuEventRecord, (Event, Stream))                                     \
  X(cuEventQuery, (Event))                                              \
  X(cuEventSynchronize, (Event))                                        \
  X(cuMemHostRegister_v2, (void*, size_t, unsigned))                    \
  X(cuMemHostUnregister, (void*))                                       \
  X(cuMemcpyHtoDAsync_v2, (DeviceAddress, const void*, size_t, Stream)) \
  X(cuMemcpyDtoHAsync_v2, (void*, DeviceAddress, size_t, Stream))

struct Api {
#define OFFLOADCTL_DECLARE(symbol, parameters) Result(*symbol) parameters;
  OFFLOADCTL_CUDA_FUNCTIONS(OFFLOADCTL_DECLARE)
#undef OFFLOADCTL_DECLARE
};

}  // namespace offloadctl::cuda
