// What a user's code starts from, in host.h's place: the whole C library, and the element types.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "portable.h"

__attribute__((visibility("default"))) void* pool;  // the loader sets it in every library
