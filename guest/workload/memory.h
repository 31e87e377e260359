/* The memory workload: fills RAM, touches it and checks it, under commands from the console. */
#pragma once

#include "guest/workload/spec.h"

/* Called on CPU 0 with all CPUs started. Returns when it is time to power off. */
void memory_workload(const struct spec *options);
