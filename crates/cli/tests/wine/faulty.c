// A library that crashes as it is loaded, or with HANGS never returns.
#include <windows.h>

BOOL WINAPI DllMain(HINSTANCE library, DWORD reason, void *reserved) {
#ifdef HANGS
    Sleep(INFINITE);
#else
    TerminateProcess(GetCurrentProcess(), STATUS_ACCESS_VIOLATION);
#endif
    return TRUE;
}
