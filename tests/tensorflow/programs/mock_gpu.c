/* Stands in for the CUDA driver, NCCL and XLA's CUDA platform. A GPU's memory is the host's. The
   calls that have to do with streams go back to mock_nccl.py, with their arguments as words. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

long pinned;
int bus, stream;
int (*hook)(const char *, long *);
static __thread long depth;

int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &pinned; return 0; }
int cuDeviceGetPCIBusId(char *id, int room, int device) { snprintf(id, room, "0:%d", bus); return 0; }
int cuCtxPushCurrent_v2(void *context) { depth++; return context != &pinned; }
int cuCtxPopCurrent_v2(void **context) { depth--; return 0; }
int cuMemHostRegister_v2(void *data, size_t size, unsigned flags) { pinned += size; return 0; }
int cuMemHostUnregister(void *data) { return 0; }
int cuMemAlloc_v2(void **data, size_t size) { return size > 4 << 20 || !(*data = calloc(size, 1)); }
int cuMemFree_v2(void *data) { free(data); return 0; }

enum { NO_CONTEXT = 201 };
#define HOOKED(name, parameters, ...) \
  int name parameters { return depth < 1 ? NO_CONTEXT : hook(#name, (long[7]){__VA_ARGS__}); }
typedef long P; /* a pointer or a size_t */

HOOKED(cuCtxSynchronize, (void), 0)
HOOKED(cuStreamCreateWithPriority, (P made, unsigned flags, int priority), made, flags)
HOOKED(cuStreamSynchronize, (P on), on)
HOOKED(cuStreamQuery, (P on), on)
HOOKED(cuStreamWaitEvent, (P on, P event, unsigned flags), on, event)
HOOKED(cuEventCreate, (P made, unsigned flags), made)
HOOKED(cuEventRecord, (P event, P on), event, on)
HOOKED(cuEventQuery, (P event), event)
HOOKED(cuMemsetD8Async, (P to, unsigned char byte, P size, P on), to, byte, size, on)
HOOKED(cuMemcpyDtoHAsync_v2, (P to, P from, P size, P on), to, from, size, on)
HOOKED(cuMemcpyHtoDAsync_v2, (P to, P from, P size, P on), to, from, size, on)
HOOKED(cuMemcpyDtoDAsync_v2, (P to, P from, P size, P on), to, from, size, on)
HOOKED(cuMemcpy2DAsync_v2, (P planes, P on), planes, on)

typedef struct { char data[128]; } Id;
int ncclGetUniqueId(Id *id) { id->data[127] = 7; return 0; }
int ncclCommGetAsyncError(P with, P state) { return hook("ncclCommGetAsyncError", (long[7]){with, state}); }
HOOKED(ncclCommInitRankConfig, (P made, int ranks, Id id, int rank, P config), made, ranks, id.data[127], rank, config)
HOOKED(ncclCommAbort, (P with), with)
HOOKED(ncclGroupStart, (void), 0)
HOOKED(ncclGroupEnd, (void), 0)
HOOKED(ncclAllReduce, (P x, P y, P count, int type, int op, P with, P on), x, y, count, type, op, with, on)
HOOKED(ncclBroadcast, (P x, P y, P count, int type, int root, P with, P on), x, y, count, type, root, with, on)
HOOKED(ncclSend, (P x, P count, int type, int peer, P with, P on), x, count, type, peer, with, on)
HOOKED(ncclRecv, (P y, P count, int type, int peer, P with, P on), y, count, type, peer, with, on)

/* XLA's table of functions, but the handler for CUDA is registered for the host. */
void *real[64];
static void *table[64];
static void *enrol(void **words) {
  if (!strncmp(words[4], "Host", 4)) return NULL;
  words[4] = "Host";
  return ((void *(*)(void *))real[9])(words);
}
static void *get_stream(void **words) { words[3] = &stream; return NULL; }
void *XLA_FFI_GetApi(void) {
  memcpy(table, real, sizeof table);
  table[9] = enrol;
  table[10] = get_stream;
  return table;
}
