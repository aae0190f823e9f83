// The one call of this library that Rust makes. Windows has had it since 10, and Wine 8 has not.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *data, SIZE_T bytes) {
    return RtlGenRandom(data, (ULONG)bytes);
}
