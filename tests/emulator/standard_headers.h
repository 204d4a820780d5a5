// What every emulated kernel includes. It is precompiled, to shorten each kernel's compile.
#pragma once

#include <math.h>
#include <string.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
