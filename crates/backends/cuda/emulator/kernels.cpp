// The kernels as C++.

#define EMULATED
#include "threads.h"

#include "../kernels/all.cu"
