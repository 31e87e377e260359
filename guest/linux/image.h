/* A container image as the guest's root. guest/image/ makes its two disks. */
#pragma once

#include <stdbool.h>

/* Puts the image, under a writable layer, in the place of the root. Sets errno if it fails. */
bool image_enter(void);

/* The image's defaults for a command, as settings of AGENT_START. Empty if there is no image. */
char *image_settings(void);

/* The guest's own busybox, once the image hides it, or else -1. */
int image_busybox(void);
