#define DTYPE float64
#include "entry_points.h"
