#define DTYPE float16
#include "entry_points.h"
