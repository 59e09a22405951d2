#define DTYPE float32
#include "entry_points.h"
