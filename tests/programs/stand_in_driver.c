// Enough of NVIDIA's driver for TensorFlow to list GPUs. Nothing can be computed on them.
// It is built as both libcuda.so.1 and libnvidia-ml.so.1. STAND_IN_* variables describe the cards.
#include <stdlib.h>
#include <string.h>

static int setting(const char *name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

int cuInit(unsigned flags) { return setting("STAND_IN_ERROR", 0); }
int cuDriverGetVersion(int *version) { *version = setting("STAND_IN_VERSION", 12080); return 0; }
int cuDeviceGetCount(int *count) { *count = setting("STAND_IN_COUNT", 1); return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Stand-in", size); return 0; }
int cuDeviceGetPCIBusId(char *id, int size, int device) { strncpy(id, "0000:00:00.0", size); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) {
  *bytes = (size_t)setting("STAND_IN_GIB", 80) << 30;
  return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int capability = setting("STAND_IN_CAPABILITY", 90);
  switch (attribute) {
    case 10: *value = 32; break;   // the warp's size
    case 16: *value = 132; break;  // multiprocessors
    case 20: *value = setting("STAND_IN_MODE", 0); break;  // the compute mode
    case 75: *value = capability / 10; break;
    case 76: *value = capability % 10; break;
    default: *value = 1024;
  }
  return 0;
}
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_STAND_IN"; return 0; }
int cuGetErrorString(int code, const char **text) { *text = "stand-in"; return 0; }

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **device) { *device = (void *)1; return 0; }
int nvmlDeviceGetCurrPcieLinkGeneration(void *device, unsigned *value) { *value = 5; return 0; }
int nvmlDeviceGetCurrPcieLinkWidth(void *device, unsigned *value) { *value = 16; return 0; }
int nvmlDeviceGetNvLinkCapability() { return 3; }  // not supported
int nvmlDeviceGetGpuFabricInfoV() { return 3; }
const char *nvmlErrorString(int code) { return "stand-in"; }
