// A stand-in for NVIDIA's driver that lists two cards, or crashes if STAND_IN_CRASHES is set.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(void) { return getenv("STAND_IN_CRASHES") ? raise(SIGSEGV) : 0; }
int cuDriverGetVersion(int* version) { return *version = 12090, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* card, int ordinal) { return *card = ordinal, 0; }
int cuDeviceGetName(char* name, int length, int card) { return snprintf(name, length, "Card %d", card), 0; }
int cuDeviceGetPCIBusId(char* id, int length, int card) { return snprintf(id, length, "0000:f%d:00.0", card), 0; }
int cuDeviceGetUuid(char* uuid, int card) { return memset(uuid, 0x11 * (1 + card), 16), 0; }
int cuDeviceTotalMem_v2(size_t* total, int card) { return *total = (size_t)(8 + 16 * card) << 30, 0; }

int cuDeviceGetAttribute(int* value, int which) {
    return *value = which == 16 ? 84 : which == 75 ? 8 : which == 76 ? 6 : 0, 0;
}
