// Linked into the Windows llama-server that the tests compile. With MinGW's threads library, a
// program that has llama.cpp's logging thread hangs as its DLLs are unloaded. This ends it sooner.
#include <cstdio>
#include <cstdlib>
#include <windows.h>

extern "C" void __wrap_exit(int status) {
    fflush(nullptr);
    TerminateProcess(GetCurrentProcess(), status);
}

// For a call of exit() inside a DLL, as after --version.
static const int registered = atexit([] { __wrap_exit(0); });
