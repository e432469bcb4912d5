// A CUDA driver that accepts every call and runs nothing, so that the host's side of a launch can be timed.
#include <stdint.h>

long launches;

int cuLaunchKernelEx() {
  ++launches;
  return 0;
}

// An H100's answers, by their numbers in cuda.h.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { kWarpSize = 10, kMajor = 75, kMinor = 76, kSharedOfMultiprocessor = 81, kSharedOfBlock = 97 };
  switch (attribute) {
    case kWarpSize: *value = 32; break;
    case kMajor: *value = 9; break;
    case kMinor: *value = 0; break;
    case kSharedOfMultiprocessor: *value = 233472; break;
    case kSharedOfBlock: *value = 232448; break;
    default: *value = 65536;
  }
  return 0;
}

int cuFuncGetAttribute(int* value, int attribute, void* function) {
  enum { kMostThreads = 0 };
  *value = attribute == kMostThreads ? 1024 : 0;
  return 0;
}

int cuPointerGetAttribute(uint64_t* address, int attribute, uint64_t pointer) {
  *address = pointer;
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = "stub";
  return 0;
}

// These answer through their first argument.
#define ANSWERS(name, Type, answer) \
  int name(Type* result) {          \
    *result = (Type)answer;         \
    return 0;                       \
  }
ANSWERS(cuCtxGetCurrent, void*, 1)
ANSWERS(cuCtxGetDevice, int, 0)
ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDevicePrimaryCtxRetain, void*, 1)
ANSWERS(cuDriverGetVersion, int, 13000)
ANSWERS(cuModuleGetFunction, void*, 1)
ANSWERS(cuModuleLoadData, void*, 1)

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeTiled)
