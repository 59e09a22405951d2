#define DTYPE bfloat16
#include "entry_points.h"
