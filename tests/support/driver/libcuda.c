/* As much of the CUDA driver as Triton 3.6 to 3.9 call. It runs nothing, and refuses what a device would. */

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_HANDLE = 400 };
enum { MOST_MODULES = 1 << 20, MOST_PARAMETERS = 256 };

struct launch_config {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
};

/* The device, which Python describes. */
int capability;
int multiprocessors;
int shared_bytes;

atomic_long launches;
static atomic_long modules;
static char is_loaded[MOST_MODULES];

/* A launch copies so many of its parameters, for the thread that made it. Narrow ones are the low bytes. */
static _Thread_local int wanted;
static _Thread_local uint64_t parameters[MOST_PARAMETERS];

uint64_t *keep_parameters(int count) {
  wanted = count;
  return parameters;
}

int cuLaunchKernelEx(const struct launch_config *config, long function, void **given, void **extra) {
  if (function <= 0 || function >= MOST_MODULES || !is_loaded[function])
    return INVALID_HANDLE;
  if (config->grid[0] > INT32_MAX || config->grid[1] > 65535 || config->grid[2] > 65535)
    return INVALID_VALUE;
  if (config->block[0] > 1024 || config->shared_bytes > (unsigned)shared_bytes)
    return INVALID_VALUE;
  for (int i = 0; i < wanted; i++)
    memcpy(&parameters[i], given[i], sizeof(uint64_t));
  wanted = 0;
  launches++;
  return OK;
}

int cuModuleLoadData(long *module, const void *image) {
  *module = ++modules;
  if (*module >= MOST_MODULES)
    return OUT_OF_MEMORY;
  is_loaded[*module] = 1;
  return OK;
}

int cuModuleUnload(long module) {
  is_loaded[module] = 0;
  return OK;
}

int cuModuleGetFunction(long *function, long module, const char *name) {
  *function = module;
  return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
  case 10: /* The warp size. */
    *value = 32;
    break;
  case 16:
    *value = multiprocessors;
    break;
  case 75:
    *value = capability / 10;
    break;
  case 76:
    *value = capability % 10;
    break;
  case 81: /* Shared memory: of a multiprocessor, and the most that a block can opt in to. */
  case 97:
    *value = shared_bytes;
    break;
  default: /* Registers and clocks. */
    *value = 65536;
  }
  return OK;
}

int cuFuncGetAttribute(int *value, int attribute, long function) {
  *value = attribute == 0 ? 1024 : 0; /* The most threads of a block; or registers and spills. */
  return OK;
}

int cuPointerGetAttribute(uint64_t *on_device, int attribute, uint64_t pointer) {
  *on_device = pointer;
  return OK;
}

int cuGetErrorString(int error, const char **text) {
  *text = error == INVALID_HANDLE ? "invalid resource handle" : "invalid argument";
  return OK;
}

int cuCtxGetCurrent(long *context) {
  *context = 1;
  return OK;
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return OK;
}

#define SUCCEEDS(name) \
  int name() { return OK; }

SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuInit)
SUCCEEDS(cuStreamIsCapturing)
