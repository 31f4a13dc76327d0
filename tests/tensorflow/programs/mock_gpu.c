/* Stands in for the CUDA driver, NCCL and XLA's CUDA platform. A GPU's memory is the host's, and
   NCCL's collectives go back to the test, which carries them out with mpi4py. */
#include <stdio.h>
#include <string.h>

long pinned, copied, depth, open_groups;
int bus;
int (*on_sum)(void *, size_t, int), (*on_broadcast)(void *, size_t, int);
static int stream, communicator;

int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &pinned; return 0; }
int cuDeviceGetPCIBusId(char *id, int room, int device) { snprintf(id, room, "0:%d", bus); return 0; }
int cuCtxPushCurrent_v2(void *context) { depth++; return context != &pinned; }
int cuCtxPopCurrent_v2(void **context) { depth--; return 0; }
int cuMemHostRegister_v2(void *data, size_t size, unsigned flags) { pinned += size; return 0; }
int cuMemHostUnregister(void *data) { return 0; }
int cuStreamSynchronize(void *on) { return on != &stream; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, void *on) {
  copied += size;
  memcpy(to, from, size);
  return on != &stream || depth < 1;
}
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, void *on) {
  return cuMemcpyDtoHAsync_v2(to, from, size, on);
}

typedef struct { char data[128]; } Id;
int ncclGetUniqueId(Id *id) { id->data[127] = 7; return 0; }
int ncclCommInitRank(void **made, int ranks, Id id, int rank) {
  *made = &communicator;
  return id.data[127] != 7 || rank >= ranks || depth < 1;
}
int ncclGroupStart(void) { open_groups++; return 0; }
int ncclGroupEnd(void) { return --open_groups; }
int ncclAllReduce(void *x, void *y, size_t count, int type, int op, void *with, void *on) {
  return x != y || op || with != &communicator || on != &stream || on_sum(y, count, type);
}
int ncclBroadcast(void *x, void *y, size_t count, int type, int root, void *with, void *on) {
  return x != y || type != 1 || with != &communicator || on != &stream || on_broadcast(y, count, root);
}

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
