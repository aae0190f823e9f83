// With OLD_CONSOLE set, the program's console refuses to act on escape codes, as Windows' legacy console does. Wine's
// accepts every mode, so this is linked into a library that the program loads anyway, and replaces the call.
#include <windows.h>

static BOOL WINAPI set_mode(HANDLE console, DWORD mode) {
    CONSOLE_SCREEN_BUFFER_INFO screen;
    if (mode & ENABLE_VIRTUAL_TERMINAL_PROCESSING && GetConsoleScreenBufferInfo(console, &screen)) {
        SetLastError(ERROR_INVALID_PARAMETER);
        return FALSE;
    }
    return SetConsoleMode(console, mode);
}

BOOL WINAPI DllMain(HINSTANCE library, DWORD reason, void *reserved) {
    if (reason != DLL_PROCESS_ATTACH || !GetEnvironmentVariableA("OLD_CONSOLE", NULL, 0)) return TRUE;
    BYTE *program = (BYTE *)GetModuleHandleA(NULL);
    IMAGE_NT_HEADERS *headers = (IMAGE_NT_HEADERS *)(program + ((IMAGE_DOS_HEADER *)program)->e_lfanew);
    IMAGE_DATA_DIRECTORY table = headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IAT];
    FARPROC *imports = (FARPROC *)(program + table.VirtualAddress);
    FARPROC real = GetProcAddress(GetModuleHandleA("kernel32.dll"), "SetConsoleMode");
    DWORD protection;
    VirtualProtect(imports, table.Size, PAGE_READWRITE, &protection);
    for (DWORD at = 0; at < table.Size / sizeof *imports; at++) {
        if (imports[at] == real) imports[at] = (FARPROC)set_mode;
    }
    return TRUE;
}
